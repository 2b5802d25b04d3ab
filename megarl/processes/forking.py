"""The fork server: a process with one thread that does its imports once, and forks a process for each task.

- A forked process adopts the orphans of whatever it starts, and the server adopts them when that process
  ends. They are killed then, so nothing outlives its task, not even a daemon.
- When the parent goes away, however that happens, all processes are killed.
- On a stop signal the server ends all its processes and exits. The same signal may have reached their
  children, or a helper that the imports have started, so none of their results can be trusted.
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
from megarl.processes.output import Capture, Output

GRACE_SECONDS = 3  # between SIGTERM and SIGKILL

ChildTask = Callable[..., bytes | None]
"""It is called in the forked process, with what the server has prepared and then each file descriptor."""

_CAUGHT = (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


@dataclass(frozen=True)
class Start:
    number: int
    task: bytes  # pickled, as only the forked process is to load it
    descriptors: int  # that follow this message
    scratch: str
    captures_output: bool


@dataclass(frozen=True)
class Signal:
    number: int
    signal: int


@dataclass(frozen=True)
class Started:
    number: int
    pid: int


@dataclass(frozen=True)
class Exited:
    number: int
    status: int  # negative for a signal
    output: Output


@dataclass
class _Forked:
    order: Start
    capture: Capture | None
    status: int | None = None
    is_winding_up: bool = False  # its whole group may clean up, also after a wrapper script has ended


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
        self._forked: dict[int, _Forked] = {}  # by process id
        self._helpers = {child.pid for child in psutil.Process().children()}  # that the imports have started
        self._selector = selectors.DefaultSelector()
        self._selector.register(connection, selectors.EVENT_READ)
        self._signals, self._signals_in = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._selector.register(self._signals, selectors.EVENT_READ)
        signal.set_wakeup_fd(self._signals_in, warn_on_full_buffer=False)
        for number in _CAUGHT:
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
                        self._let_all_clean_up()
                        return
                    self._reap()
                if self._connection.poll():
                    self._obey(self._connection.recv())
        finally:
            forked, self._forked, self._helpers = self._forked, {}, set()
            while self._kill_orphans():
                with suppress(ChildProcessError):
                    os.wait()
            for each in forked.values():
                scratch.remove(each.order.scratch)

    def _obey(self, order: Start | Signal) -> None:
        if isinstance(order, Signal):
            for pid in [pid for pid, each in self._forked.items() if each.order.number == order.number]:
                self._signal(pid, order.signal)
            self._reap()
            return
        descriptors = [recv_handle(self._connection) for _ in range(order.descriptors)]
        capture = Capture() if order.captures_output else None
        sys.stdout.flush()
        # A signal that came before the child has its own handlers would be taken for the server's.
        signal.pthread_sigmask(signal.SIG_BLOCK, _CAUGHT)
        if not (pid := os.fork()):
            self._run_task(order, descriptors, capture)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _CAUGHT)
        self._forked[pid] = _Forked(order, capture)
        for descriptor in descriptors:
            os.close(descriptor)
        if capture:
            capture.begin_reading()
            for pipe in capture.pipes:
                self._selector.register(pipe, selectors.EVENT_READ, capture)
        self._connection.send(Started(order.number, pid))

    def _signal(self, pid: int, number: int) -> None:
        self._forked[pid].is_winding_up = number == signal.SIGTERM
        try:
            os.killpg(pid, number)
        except ProcessLookupError:  # it has yet to make its group
            if self._forked[pid].status is None:
                os.kill(pid, number)

    def _let_all_clean_up(self) -> None:
        """The parent is told first, by the end of the connection."""
        self._connection.close()
        for pid in self._forked:
            self._signal(pid, signal.SIGTERM)
        deadline = time.monotonic() + GRACE_SECONDS
        while time.monotonic() < deadline and any(map(_has_members, self._forked)):
            self._collect_statuses()
            time.sleep(0.02)

    def _run_task(self, order: Start, descriptors: list[int], capture: Capture | None) -> NoReturn:
        status = 1
        try:
            if capture:
                capture.begin_writing()
            self._leave_server()
            scratch.set_own(order.scratch)
            for descriptor in descriptors:
                os.set_inheritable(descriptor, False)
            returned = pickle.loads(order.task)(self._prepared, *descriptors)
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
        for number in _CAUGHT:
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _CAUGHT)
        self._connection.close()
        self._selector.close()
        os.close(self._signals)
        os.close(self._signals_in)
        for other in self._forked.values():
            if other.capture:
                other.capture.close()
        resource.setrlimit(resource.RLIMIT_NOFILE, self._file_limits)

    def _collect_statuses(self) -> None:
        with suppress(ChildProcessError):
            while (found := os.waitpid(-1, os.WNOHANG))[0]:
                if found[0] in self._forked:
                    self._forked[found[0]].status = os.waitstatus_to_exitcode(found[1])

    def _reap(self) -> None:
        self._collect_statuses()
        over = [pid for pid, each in self._forked.items() if each.status is not None]
        over = [pid for pid in over if not (self._forked[pid].is_winding_up and _has_members(pid))]
        ended = list(map(self._forked.pop, over))
        self._kill_orphans()
        for each in ended:
            scratch.remove(each.order.scratch)
        for each in ended:
            for pipe in each.capture.pipes if each.capture else ():
                with suppress(KeyError):
                    self._selector.unregister(pipe)
            output = each.capture.finish() if each.capture else Output()
            self._connection.send(Exited(each.order.number, each.status or 0, output))

    def _kill_orphans(self) -> bool:
        """Their own children are adopted next, and go in the following round."""
        spared = self._forked.keys() | self._helpers
        orphans = [child for child in psutil.Process().children() if child.pid not in spared]
        orphans = [child for child in orphans if os.getpgid(child.pid) not in self._forked]
        for orphan in orphans:
            with suppress(psutil.Error):
                orphan.kill()
        return bool(orphans)


def _has_members(group: int) -> bool:
    try:
        os.killpg(group, 0)
    except ProcessLookupError:
        return False
    return True
