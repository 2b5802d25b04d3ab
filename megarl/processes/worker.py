"""The parent's handle on a worker: a forked process that holds one object, and answers calls to its methods.

- A call that passes its deadline is cancelled. If the worker does not confirm that soon, it is killed.
- A deadline restarts when an earlier call is answered, so time queued at a user's semaphore does not count.
- Threads do the sending and receiving, so a stuck worker never blocks the event loop.
"""

import asyncio
import inspect
import itertools
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from multiprocessing.connection import Pipe
from typing import Any

from megarl.concurrency import DaemonThreads
from megarl.outcomes import Cause, Failure
from megarl.processes.fork_server import IMPORT_SECONDS, ForkServer
from megarl.processes.serving import Call, serve

_CANCEL_SECONDS = 3


@dataclass
class _PendingCall:
    answer: Future[Any] = field(default_factory=Future)  # a result or an exception, as a value
    since: float = field(default_factory=time.monotonic)
    expired: bool = False


class Worker:
    """A process that holds `cls(*arguments)`. Calls to async methods may be concurrent."""

    def __init__(self, server: ForkServer, cls: type, *arguments: Any) -> None:
        self._cls, self._is_async = cls, False
        self._connection, worker_end = Pipe()
        with worker_end:
            self._process = server.start(partial(serve, cls, arguments), [worker_end.fileno()])
        self._lock, self._numbers = threading.Lock(), itertools.count(1)
        self._loading = _PendingCall()
        self._pending = {0: self._loading}
        self._exit_failure: Failure | None = None
        self._sender = DaemonThreads(limit=1)
        threading.Thread(target=self._listen, daemon=True).start()
        self._process.ended.add_done_callback(lambda ended: self.kill(ended.result().as_failure()))

    @property
    def alive(self) -> bool:
        return self._exit_failure is None

    async def call(self, method: str, *arguments: Any, seconds: float = IMPORT_SECONDS) -> Any:
        """Raises `Failure`, or the `UserError` that the method raised."""
        self._is_async = inspect.iscoroutinefunction(getattr(self._cls, method))
        try:
            await self._await_result(0, self._loading, IMPORT_SECONDS)
        except Exception:
            self.kill()
            raise
        number, call = next(self._numbers), _PendingCall()
        with self._lock:
            if self._exit_failure:
                raise Failure(Cause.LOST, self._exit_failure.detail)  # not this call's fault
            self._pending[number] = call
            self._sender.submit(self._connection.send, Call(number, method, arguments))
        return await self._await_result(number, call, seconds)

    def kill(self, failure: Failure | None = None) -> None:
        """Kills the process, and fails its pending calls with `failure`."""
        with self._lock:
            if self._exit_failure:
                return
            self._exit_failure = failure or Failure(Cause.LOST, "its process was ended")
            self._process.kill()
            self._sender.shutdown(cancel_futures=True)
            for call in self._pending.values():
                call.answer.set_result(Failure(self._exit_failure.cause, self._exit_failure.detail))
            self._pending.clear()

    async def _await_result(self, number: int, call: _PendingCall, seconds: float) -> Any:
        answered = asyncio.wrap_future(call.answer)
        try:
            while not call.answer.done() and (left := call.since + seconds - time.monotonic()) > 0:
                await asyncio.wait([answered], timeout=left)
        except asyncio.CancelledError:
            self._cancel(number, call)
            raise
        if not call.answer.done():
            self._cancel(number, call)
            await asyncio.wait([answered], timeout=_CANCEL_SECONDS)
            if not call.answer.done():
                self.kill(Failure(Cause.LOST, "its process was stuck"))
            raise Failure(Cause.TIMED_OUT, f"it gave no answer within {seconds:g} s")
        if isinstance(result := call.answer.result(), Exception):
            raise result
        return result

    def _cancel(self, number: int, call: _PendingCall) -> None:
        call.expired = True
        if not self._is_async:
            self.kill()
        elif self.alive:
            self._sender.submit(self._connection.send, Call(number))

    def _listen(self) -> None:
        try:
            with suppress(EOFError, OSError):  # the fork server reports how the process ended
                while True:
                    number, result = self._connection.recv()
                    with self._lock:
                        self._deliver(number, result)
        except Exception as error:  # from unpickling a user's object
            self.kill(Failure(Cause.MISUSED, f"its answer could not be read: {error}"))

    def _deliver(self, number: int, result: Any) -> None:
        if (call := self._pending.pop(number, None)) is None:
            return
        call.answer.set_result(result)
        if not call.expired:
            now = time.monotonic()
            for later, other in self._pending.items():
                if later > number:
                    other.since = now
