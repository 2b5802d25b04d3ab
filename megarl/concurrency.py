"""The process's only event loop, and the bridges between it and blocking code.

By default the loop runs on the main thread, and only during `wait_for`. Inside `loop_in_background` it runs
continuously on a thread of its own. Device work stays on the main thread either way.
"""

import asyncio
import queue
import threading
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import Any, TypeVar

T = TypeVar("T")

_SHUTDOWN_SECONDS = 30

_in_background = threading.Event()
_main_thread_calls: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()


class DaemonThreads(ThreadPoolExecutor):
    """A thread pool in which a call that hangs never blocks the process's exit.

    It starts threads as they are needed, up to `limit`, and they live until `shutdown`. It derives from
    `ThreadPoolExecutor` only because asyncio takes no other kind as its default executor.
    """

    def __init__(self, limit: int | None = None) -> None:
        self._limit, self._started = limit, 0
        self._idle = threading.Semaphore(0)
        self._calls: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = queue.SimpleQueue()
        self._cancelling = False

    async def call(self, function: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self.submit(function))

    def submit(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        future: Future[T] = Future()
        self._calls.put((future, partial(function, *args, **kwargs)))
        if not self._idle.acquire(blocking=False) and self._started != self._limit:
            self._started += 1
            threading.Thread(target=self._work, daemon=True).start()
        return future

    def shutdown(self, wait: bool = False, *, cancel_futures: bool = False) -> None:
        """Never waits, since a call may never return."""
        self._cancelling = cancel_futures
        self._calls.put(None)

    def _work(self) -> None:
        while call := self._calls.get():
            future, function = call
            if self._cancelling:
                future.cancel()
            if future.set_running_or_notify_cancel():
                _run_into_future(future, function)
            self._idle.release()
        self._calls.put(None)  # pass the shutdown on to the next thread


def _run_into_future(future: Future[T], function: Callable[[], T]) -> None:
    try:
        future.set_result(function())
    except BaseException as error:
        if isinstance(error, Exception) and not isinstance(error, StopIteration):
            future.set_exception(error)
            return
        # SystemExit would end the event loop, and asyncio's futures cannot hold a StopIteration.
        wrapped = RuntimeError(f"{type(error).__name__}: {error}")
        wrapped.__cause__ = error
        future.set_exception(wrapped)


@cache
def event_loop() -> asyncio.AbstractEventLoop:
    """The process's only loop. Semaphores and HTTP clients are bound to the first loop that uses them."""
    loop = asyncio.new_event_loop()
    loop.set_default_executor(DaemonThreads())
    return loop


@contextmanager
def loop_in_background() -> Iterator[None]:
    """Runs the loop on its own thread, so tasks go on during training. They share it, as SQLite needs."""
    if _in_background.is_set():
        yield
        return
    loop = event_loop()
    stop = loop.create_future()
    thread = threading.Thread(target=_run_despite_system_exit, args=(stop,), name="event loop", daemon=True)
    _in_background.set()
    thread.start()
    try:
        yield
    finally:
        loop.call_soon_threadsafe(stop.set_result, None)
        thread.join(_SHUTDOWN_SECONDS)
        _in_background.clear()


def wait_for(work: Coroutine[Any, Any, T]) -> T:
    """Blocks the main thread until `work` is done on the loop."""
    if not _in_background.is_set():
        return _run_despite_system_exit(event_loop().create_task(work))
    outcome = asyncio.run_coroutine_threadsafe(work, event_loop())
    outcome.add_done_callback(lambda _: _main_thread_calls.put(lambda: None))
    while not outcome.done():
        _main_thread_calls.get()()
    return outcome.result()


def run_to_end(work: Coroutine[Any, Any, T]) -> T:
    """Like `wait_for`, but cancels all other tasks if `work` fails."""
    try:
        return wait_for(work)
    except BaseException:
        wait_for(_cancel_other_tasks())
        raise


async def on_main_thread(function: Callable[[], T]) -> T:
    """Runs device work on the main thread, once that is free. Other tasks may run in the meantime."""
    if not _in_background.is_set():
        await asyncio.sleep(0)
        return function()
    outcome: Future[T] = Future()

    def call() -> None:
        if outcome.set_running_or_notify_cancel():
            try:
                outcome.set_result(function())
            except Exception as error:  # a KeyboardInterrupt must reach the main thread
                outcome.set_exception(error)

    _main_thread_calls.put(call)
    return await asyncio.wrap_future(outcome)


async def _cancel_other_tasks() -> None:
    if tasks := asyncio.all_tasks() - {asyncio.current_task()}:
        for task in tasks:
            task.cancel()
            task.add_done_callback(_mark_exception_retrieved)
        await asyncio.wait(tasks, timeout=_SHUTDOWN_SECONDS)


def _run_despite_system_exit(work: asyncio.Future[T]) -> T:
    """Restarts the loop when a task's `sys.exit` stops it. Whoever awaits that task sees its failure."""
    while not work.done():
        with suppress(SystemExit), _outer_loop_hidden():
            event_loop().run_until_complete(work)
    return work.result()


@contextmanager
def _outer_loop_hidden() -> Iterator[None]:
    """asyncio refuses to run a loop within another, such as Jupyter's. That one is blocked meanwhile."""
    outer = asyncio._get_running_loop()
    asyncio._set_running_loop(None)
    try:
        yield
    finally:
        asyncio._set_running_loop(outer)


def _mark_exception_retrieved(task: asyncio.Task[Any]) -> None:
    """Keeps asyncio from logging "Task exception was never retrieved"."""
    if not task.cancelled():
        task.exception()
