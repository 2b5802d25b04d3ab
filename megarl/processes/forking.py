"""The fork server: a single-threaded process that does its imports once, and forks a child for each task.

- A child adopts its orphaned descendants. When the child ends, the server adopts and kills them, so nothing
  outlives its task, not even a daemon.
- The server reports a request's number twice: with the child's process id, and then with its `Ended`.
- When the parent ends, for any reason, all children are killed.
- On a stop signal the server ends all its children and exits. The same signal may have reached their
  descendants, or a helper that the imports started, so none of their results can be trusted.
"""

import gc
import os
import pickle
import resource
import selectors
import signal
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import Any, NoReturn

import psutil

from megarl.errors import UserError
from megarl.processes import scratch
from megarl.processes.exit_with_parent import adopt_orphans, die_with_parent
from megarl.processes.output import Capture, Ended

GRACE_SECONDS = 3  # between SIGTERM and SIGKILL

ChildTask = Callable[..., bytes | None]
"""A function that runs in the child. Its arguments are the result of `prepare`, then the file descriptors."""

_HANDLED_SIGNALS = (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


@dataclass(frozen=True)
class Start:
    """A request to the server: fork a child."""

    number: int
    task: bytes  # pickled, so that only the child unpickles it
    descriptors: int  # how many follow this message
    scratch: str
    captures_output: bool


@dataclass(frozen=True)
class Signal:
    """A request to the server: signal a child's process group."""

    number: int
    signal: int


@dataclass
class _Child:
    request: Start
    capture: Capture | None
    status: int | None = None
    is_terminating: bool = False  # after SIGTERM: its group may clean up, even once a wrapper script ends


def serve(descriptor: int) -> None:
    os.set_inheritable(descriptor, False)
    adopt_orphans()
    with suppress(EOFError, ConnectionError), Connection(descriptor) as connection:
        try:
            prepared = connection.recv()()
        except UserError as error:
            connection.send(str(error))
        except (Exception, SystemExit):
            connection.send(f"it could not be loaded: {traceback.format_exc().rstrip()}")
        else:
            server = _Server(connection, prepared)
            connection.send(None)
            server.run()


class _Server:
    def __init__(self, connection: Connection, prepared: Any) -> None:
        self._connection, self._prepared = connection, prepared
        self._children: dict[int, _Child] = {}  # by process id
        self._helpers = {child.pid for child in psutil.Process().children()}  # started by the imports
        self._selector = selectors.DefaultSelector()
        self._selector.register(connection, selectors.EVENT_READ)
        self._signals, self._signals_in = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._selector.register(self._signals, selectors.EVENT_READ)
        signal.set_wakeup_fd(self._signals_in, warn_on_full_buffer=False)
        for number in _HANDLED_SIGNALS:
            signal.signal(number, lambda *unused: None)
        self._file_limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (self._file_limits[1], self._file_limits[1]))
        gc.freeze()  # else a forked process's first collection would copy all of these pages

    def run(self) -> None:
        try:
            while True:
                for key, _ in self._selector.select():
                    if key.data and not key.data.read(key.fd):
                        self._selector.unregister(key.fd)
                with suppress(BlockingIOError):
                    if set(os.read(self._signals, 1 << 16)) != {signal.SIGCHLD}:
                        self._terminate_all()
                        return
                    self._reap()
                if self._connection.poll():
                    self._handle(self._connection.recv())
        finally:
            children, self._children, self._helpers = self._children, {}, set()
            while self._kill_orphans():
                with suppress(ChildProcessError):
                    os.wait()
            for child in children.values():
                scratch.remove(child.request.scratch)

    def _handle(self, request: Start | Signal) -> None:
        if isinstance(request, Signal):
            for pid, child in self._children.items():
                if child.request.number == request.number:
                    self._signal(pid, request.signal)
            self._reap()
            return
        descriptors = [recv_handle(self._connection) for _ in range(request.descriptors)]
        capture = Capture() if request.captures_output else None
        sys.stdout.flush()
        # A signal that came before the child has its own handlers would be taken for the server's.
        signal.pthread_sigmask(signal.SIG_BLOCK, _HANDLED_SIGNALS)
        if not (pid := os.fork()):
            self._run_task(request, descriptors, capture)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _HANDLED_SIGNALS)
        self._children[pid] = _Child(request, capture)
        for descriptor in descriptors:
            os.close(descriptor)
        if capture:
            capture.begin_reading()
            for pipe in capture.pipes:
                self._selector.register(pipe, selectors.EVENT_READ, capture)
        self._connection.send((request.number, pid))

    def _signal(self, pid: int, number: int) -> None:
        self._children[pid].is_terminating = number == signal.SIGTERM
        try:
            os.killpg(pid, number)
        except ProcessLookupError:  # the child has not called `setsid` yet
            if self._children[pid].status is None:
                os.kill(pid, number)

    def _terminate_all(self) -> None:
        """Closes the connection to tell the parent, then gives all children SIGTERM and a grace period."""
        self._connection.close()
        for pid in self._children:
            self._signal(pid, signal.SIGTERM)
        deadline = time.monotonic() + GRACE_SECONDS
        while time.monotonic() < deadline and any(map(_has_members, self._children)):
            self._collect_statuses()
            time.sleep(0.02)

    def _run_task(self, request: Start, descriptors: list[int], capture: Capture | None) -> NoReturn:
        status = 1
        try:
            if capture:
                capture.begin_writing()
            self._leave_server()
            scratch.assign(request.scratch)
            for descriptor in descriptors:
                os.set_inheritable(descriptor, False)
            returned = pickle.loads(request.task)(self._prepared, *descriptors)
            if capture and returned:
                with open(capture.returned, "wb") as file:
                    file.write(returned)
            status = 0
        except BaseException as error:
            traceback.print_exception(error)
        finally:
            with suppress(Exception):
                sys.stdout.flush()
            os._exit(status)

    def _leave_server(self) -> None:
        os.setsid()
        die_with_parent()
        adopt_orphans()
        signal.set_wakeup_fd(-1)
        for number in _HANDLED_SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _HANDLED_SIGNALS)
        self._connection.close()
        self._selector.close()
        os.close(self._signals)
        os.close(self._signals_in)
        for other in self._children.values():
            if other.capture:
                other.capture.close()
        resource.setrlimit(resource.RLIMIT_NOFILE, self._file_limits)

    def _collect_statuses(self) -> None:
        with suppress(ChildProcessError):
            while (waited := os.waitpid(-1, os.WNOHANG))[0]:
                if waited[0] in self._children:
                    self._children[waited[0]].status = os.waitstatus_to_exitcode(waited[1])

    def _reap(self) -> None:
        self._collect_statuses()
        finished = [pid for pid, child in self._children.items() if child.status is not None]
        finished = [pid for pid in finished if not (self._children[pid].is_terminating and _has_members(pid))]
        ended = list(map(self._children.pop, finished))
        self._kill_orphans()
        for child in ended:
            scratch.remove(child.request.scratch)
        for child in ended:
            for pipe in child.capture.pipes if child.capture else ():
                with suppress(KeyError):
                    self._selector.unregister(pipe)
            report = child.capture.finish(child.status or 0) if child.capture else Ended(child.status)
            self._connection.send((child.request.number, report))

    def _kill_orphans(self) -> bool:
        """Returns whether there were any. Their children are then adopted, and killed by the next call."""
        spared = self._children.keys() | self._helpers
        orphans = [child for child in psutil.Process().children() if child.pid not in spared]
        orphans = [child for child in orphans if os.getpgid(child.pid) not in self._children]
        for orphan in orphans:
            with suppress(psutil.Error):
                orphan.kill()
        return bool(orphans)


def _has_members(group: int) -> bool:
    with suppress(ProcessLookupError):
        os.killpg(group, 0)
        return True
    return False
