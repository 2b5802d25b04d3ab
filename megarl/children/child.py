"""The parent's handle on a child process.

- The child and all that it starts are one process group, which ends with `kill` or with this process.
- A call that passes its deadline is cancelled. If the child does not confirm that soon, it is killed.
- A deadline starts again when an earlier call is answered, so queueing at a user's semaphore is not timed.
- Threads do the sending and receiving, so a stuck child never blocks the event loop.
"""

import asyncio
import itertools
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Pipe
from typing import Any

from megarl.children.lifeline import dismiss, shell_reading_from_us
from megarl.children.serving import Call, CallFailed
from megarl.concurrency import DaemonThreads

_IMPORT_SECONDS = 300
_CANCEL_SECONDS = 3


class ChildLost(CallFailed):
    """The child died or was killed during the call. If it served others too, one of them may be to blame."""


@dataclass
class _OpenCall:
    answer: Future[Any] = field(default_factory=Future)  # a result or an exception, as a value
    since: float = field(default_factory=time.monotonic)
    expired: bool = False


class Child:
    def __init__(self, server: type, arguments: tuple[Any, ...], side_by_side: bool = False) -> None:
        """The child makes `server(*arguments)`. Only async methods can be called `side_by_side`."""
        self.side_by_side = side_by_side
        self._leader = shell_reading_from_us("read _; kill -s KILL 0")
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [
                    sys.executable,
                    "-c",
                    f"from megarl.children.serving import serve; serve({theirs.fileno()})",
                ],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                process_group=self._leader.pid,
            )
        self._lock, self._numbers = threading.Lock(), itertools.count(1)
        self._loading = _OpenCall()
        self._open = {0: self._loading}
        self._ending: str | None = None
        self._sender = DaemonThreads(limit=1)
        self._sender.submit(self._connection.send, (server, arguments))
        threading.Thread(target=self._listen, daemon=True).start()

    @property
    def alive(self) -> bool:
        return self._ending is None and self._process.poll() is None

    async def call(self, method: str, *arguments: Any, seconds: float = _IMPORT_SECONDS) -> Any:
        """Raises `CallFailed`, or the `UserError` that the method raised."""
        await self._outcome(0, self._loading, _IMPORT_SECONDS)
        number, call = next(self._numbers), _OpenCall()
        with self._lock:
            if self._ending:
                raise ChildLost(self._ending)
            self._open[number] = call
            self._sender.submit(self._connection.send, Call(number, method, arguments))
        return await self._outcome(number, call, seconds)

    def kill(self, reason: str = "its process was ended") -> None:
        with self._lock:
            if self._ending:
                return
            self._ending = reason
            with suppress(ProcessLookupError):
                os.killpg(self._leader.pid, signal.SIGKILL)
            self._process.kill()  # it may have left the group
            self._process.wait()
            dismiss(self._leader)
            self._sender.shutdown(cancel_futures=True)
            for call in self._open.values():
                call.answer.set_result(ChildLost(reason))
            self._open.clear()

    async def _outcome(self, number: int, call: _OpenCall, seconds: float) -> Any:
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
                self.kill("its process was stuck")
            failure = CallFailed if self.alive else ChildLost
            raise failure(f"it gave no answer within {seconds:g} s", timed_out=True)
        if isinstance(result := call.answer.result(), Exception):
            raise result
        return result

    def _cancel(self, number: int, call: _OpenCall) -> None:
        call.expired = True
        if not self.side_by_side:
            self.kill()
        elif self.alive:
            self._sender.submit(self._connection.send, Call(number))

    def _listen(self) -> None:
        try:
            while True:
                number, result = self._connection.recv()
                with self._lock:
                    self._deliver(number, result)
        except (EOFError, OSError):
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(1)
            self.kill(f"its process ended with status {self._process.returncode}")
        except Exception as error:  # from unpickling a user's object
            self.kill(f"its answer could not be read: {error}")

    def _deliver(self, number: int, result: Any) -> None:
        if (call := self._open.pop(number, None)) is None:
            return
        call.answer.set_result(result)
        if not call.expired:
            now = time.monotonic()
            for later, other in self._open.items():
                if later > number:
                    other.since = now
