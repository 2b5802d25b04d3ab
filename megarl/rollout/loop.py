"""The event loop on which episodes are played."""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")

_WIND_UP_SECONDS = 30


class _Abandonable(ThreadPoolExecutor):
    """Runs each call on a daemon thread, so that one that hangs blocks neither other calls nor the exit."""

    def submit(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        future: Future[T] = Future()

        def call() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function(*args, **kwargs))
                except BaseException as error:
                    future.set_exception(error)

        threading.Thread(target=call, daemon=True).start()
        return future


@cache
def _loop() -> asyncio.AbstractEventLoop:
    """One for the process, as users' semaphores and HTTP clients are bound to the first that they meet."""
    loop = asyncio.new_event_loop()
    loop.set_default_executor(_Abandonable())
    return loop


def run_to_end(coroutine: Coroutine[Any, Any, T]) -> T:
    """After a failure, whatever is still running is cancelled."""
    loop = _loop()
    try:
        return loop.run_until_complete(coroutine)
    except BaseException:
        if tasks := asyncio.all_tasks(loop):
            for task in tasks:
                task.cancel()
                task.add_done_callback(lambda ended: ended.cancelled() or ended.exception())
            loop.run_until_complete(asyncio.wait(tasks, timeout=_WIND_UP_SECONDS))
        raise
