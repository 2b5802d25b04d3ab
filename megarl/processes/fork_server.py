"""The parent's handle on a fork server. Threads do the I/O, so a stuck server never blocks the caller."""

import asyncio
import importlib
import itertools
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from multiprocessing.connection import Pipe
from multiprocessing.reduction import send_handle
from typing import Any

from megarl.concurrency import DaemonThreads
from megarl.errors import UserError
from megarl.outcomes import REPEATS
from megarl.processes import scratch, stop_signals
from megarl.processes.forking import GRACE_SECONDS, ChildTask, Signal, Start
from megarl.processes.output import Ended
from megarl.processes.stop_signals import STOP_SIGNALS

IMPORT_SECONDS = 300


def import_modules(*names: str) -> None:
    """The usual `prepare` function of a fork server."""
    for name in names:
        importlib.import_module(name)


class Process:
    """The parent's handle on a forked process and its descendants."""

    def __init__(self, send_signal: Callable[[int], None]) -> None:
        self._send_signal = send_signal
        self.scratch = scratch.new_path()
        self.pid: int | None = None  # once it has started
        self.ended: Future[Ended] = Future()
        self.ended.set_running_or_notify_cancel()

    def kill(self) -> None:
        if not self.ended.done():
            self._send_signal(signal.SIGKILL)

    async def end(self) -> Ended:
        """Sends SIGTERM, and SIGKILL after a grace period, unless the process has already ended."""
        ended = asyncio.wrap_future(self.ended)
        try:
            if not self.ended.done():
                self._send_signal(signal.SIGTERM)
                await asyncio.wait([ended], timeout=GRACE_SECONDS)
        finally:
            self.kill()
        return await ended


class ForkServer:
    """Forks processes from a server that has called `prepare`, and restarts the server if it ends.

    `environment` replaces this process's environment variables. The methods are thread-safe.
    """

    def __init__(self, prepare: Callable[[], Any], environment: Mapping[str, str] | None = None) -> None:
        self._prepare, self._environment = prepare, environment
        self._lock, self._is_closed = threading.Lock(), False
        self._launches = [_ServerProcess(prepare, environment)]

    def wait_until_prepared(self, name: str) -> None:
        """Raises `UserError` if `prepare` has failed. `name` is the configuration key to blame."""
        for tries in range(1 + REPEATS):
            launch = self._live_server() if tries else self._launches[-1]
            try:
                problem = launch.problem.result(IMPORT_SECONDS)
            except TimeoutError:
                problem = f"it was not imported within {IMPORT_SECONDS} s"
            if not launch.was_killed:
                break
        if problem:
            raise UserError(problem if name in problem else f"{name}: {problem}")

    def start(
        self, task: ChildTask, descriptors: Sequence[int] = (), captures_output: bool = False
    ) -> Process:
        """The process gets copies of `descriptors`, so the caller may close them at once."""
        return self._live_server().start(task, descriptors, captures_output)

    def close(self) -> None:
        """Stops the server, and waits until all of its processes have ended."""
        self._is_closed = True
        for launch in self._launches:
            launch.close()

    def _live_server(self) -> "_ServerProcess":
        with self._lock:
            if self._launches[-1].is_lost and not self._is_closed:
                ending = [launch for launch in self._launches if launch.listener.is_alive()]
                self._launches = [*ending, _ServerProcess(self._prepare, self._environment)]
            return self._launches[-1]


class _ServerProcess:
    """One server process, from its start to its exit."""

    def __init__(self, prepare: Callable[[], Any], environment: Mapping[str, str] | None) -> None:
        self._connection, server_end = Pipe()
        # Not PYTHONPATH, which a command that has its own Python would inherit.
        paths = list(map(os.path.abspath, sys.path))
        program = f"import sys; sys.path[:] = {paths!r}; from megarl.processes.forking import serve; "
        with server_end:
            self._process = subprocess.Popen(
                [sys.executable, "-c", f"{program}serve({server_end.fileno()})"],
                stdin=subprocess.DEVNULL,
                pass_fds=[server_end.fileno()],
                env=environment,
                start_new_session=True,
            )
        self.problem: Future[str | None] = Future()  # the error from `prepare`
        self.is_lost = self._is_closing = False
        self._numbers, self._lock = itertools.count(), threading.Lock()
        self._children: dict[int, Process] = {}
        self._sender = DaemonThreads(limit=1)
        self._sender.submit(self._connection.send, prepare)
        self.listener = threading.Thread(target=self._listen, daemon=True)  # outlives the process
        self.listener.start()

    @property
    def was_killed(self) -> bool:
        return -(self._process.returncode or 0) in STOP_SIGNALS

    def start(self, task: ChildTask, descriptors: Sequence[int], captures_output: bool) -> Process:
        number = next(self._numbers)
        process = Process(lambda kind: self._send_later(Signal(number, kind)))
        request = Start(number, pickle.dumps(task), len(descriptors), process.scratch, captures_output)
        with self._lock:
            if self.is_lost:
                process.ended.set_result(Ended(None))
            else:
                self._children[number] = process
                self._send_later(request, list(map(os.dup, descriptors)))
        return process

    def close(self) -> None:
        self._is_closing = True
        if not self.problem.done():
            self._process.kill()
        with suppress(OSError), socket.socket(fileno=os.dup(self._connection.fileno())) as ours:
            ours.shutdown(socket.SHUT_RDWR)
        self.listener.join()

    def _send_later(self, request: Start | Signal, descriptors: Sequence[int] = ()) -> None:
        def send() -> None:
            try:
                self._connection.send(request)
                for descriptor in descriptors:
                    send_handle(self._connection, descriptor, self._process.pid)
            finally:
                for descriptor in descriptors:
                    os.close(descriptor)

        self._sender.submit(send)

    def _listen(self) -> None:
        with suppress(EOFError, OSError):
            self.problem.set_result(self._connection.recv())
            while True:
                self._handle(*self._connection.recv())
        if not self._is_closing:
            stop_signals.note_failure()
        with self._lock:
            self.is_lost = True
            self._sender.shutdown()
        self._clean_up()

    def _handle(self, number: int, report: int | Ended) -> None:
        with self._lock:
            if isinstance(report, int):
                self._children[number].pid = report
                return
            process = self._children.pop(number)
        process.ended.set_result(report)

    def _clean_up(self) -> None:
        """Kills the children and removes their folders, in case the server was killed or is stuck."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(GRACE_SECONDS + 2)
        has_cleaned_up = self._process.returncode == 0
        groups = [self._process.pid, *(child.pid for child in self._children.values())]
        for group in [] if has_cleaned_up else filter(None, groups):
            with suppress(ProcessLookupError):
                os.killpg(group, signal.SIGKILL)
        self._process.wait()
        if not self.problem.done():
            self.problem.set_result("the process that imports it has died")
        for process in self._children.values():
            scratch.remove(process.scratch)
            process.ended.set_result(Ended(None, tail=self.problem.result() or ""))
