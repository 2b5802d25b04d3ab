"""The process's one event loop, and the one bridge from it to code that blocks."""

import asyncio
import queue
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from typing import Any, TypeVar

T = TypeVar("T")

_WIND_UP_SECONDS = 30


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
            threading.Thread(target=self._serve, daemon=True).start()
        return future

    def shutdown(self, wait: bool = False, *, cancel_futures: bool = False) -> None:
        """Never waits, since a call may never return."""
        self._cancelling = cancel_futures
        self._calls.put(None)

    def _serve(self) -> None:
        while call := self._calls.get():
            future, function = call
            if self._cancelling:
                future.cancel()
            if future.set_running_or_notify_cancel():
                _settle(future, function)
            self._idle.release()
        self._calls.put(None)  # for the next thread


def _settle(future: Future[T], function: Callable[[], T]) -> None:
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
    """One for the process, as semaphores and HTTP clients are bound to the first loop that they meet."""
    loop = asyncio.new_event_loop()
    loop.set_default_executor(DaemonThreads())
    return loop


def run_to_end(work: Awaitable[T]) -> T:
    """Runs the loop until `work` is done. Other tasks pause then; after a failure they are cancelled."""
    loop = event_loop()
    try:
        return _outlive_exits(asyncio.ensure_future(work, loop=loop))
    except BaseException:
        if tasks := asyncio.all_tasks(loop):
            for task in tasks:
                task.cancel()
                task.add_done_callback(_discard_outcome)
            _outlive_exits(loop.create_task(asyncio.wait(tasks, timeout=_WIND_UP_SECONDS)))
        raise


def _outlive_exits(work: asyncio.Future[T]) -> T:
    """`sys.exit` in any task stops the loop. That task has failed by then, as whoever awaits it learns."""
    while not work.done():
        with suppress(SystemExit):
            event_loop().run_until_complete(work)
    return work.result()


def _discard_outcome(task: asyncio.Task[Any]) -> None:
    """Else asyncio prints each exception that nobody has read."""
    if not task.cancelled():
        task.exception()
