"""A process that imports the agent once, and forks a process for each episode. It has one thread.

- An episode's process adopts the orphans of whatever it starts, and this one adopts them when that ends.
  They are killed then, so nothing outlives its episode, not even a daemon.
- When the trainer goes away, however that happens, all episodes are killed.
- Only the end of an episode's output is kept.
"""

import ctypes
import gc
import os
import resource
import selectors
import signal
import sys
import traceback
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import NoReturn

import psutil

from megarl.agents.programs import Assignment, Program, load_program
from megarl.errors import UserError

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_LIBC = ctypes.CDLL(None)
_KEPT_BYTES = 1 << 16
_CLIENT_HINT = "\nEach episode has its own key, so make the client inside the function, or use agent.command"


@dataclass(frozen=True)
class Start:
    number: int
    assignment: Assignment


@dataclass(frozen=True)
class Signal:
    number: int
    signal: int


@dataclass(frozen=True)
class Ended:
    number: int
    status: int  # negative for a signal
    output: str = ""  # the end of both streams
    last_line: str = ""  # of standard output, that is not blank
    returned: bytes = b""  # by a function


@dataclass
class _Episode:
    number: int
    stdout: int
    stderr: int
    returned: int  # a file in memory
    output: bytes = b""
    printed: bytes = b""  # on standard output
    status: int | None = None
    is_winding_up: bool = False  # its whole group may clean up, also after a wrapper script has ended


def serve(descriptor: int) -> None:
    os.set_inheritable(descriptor, False)
    with suppress(EOFError, ConnectionError), Connection(descriptor) as connection:
        config = connection.recv()
        try:
            program = load_program(config)
        except UserError as error:
            connection.send(f"{error}{_CLIENT_HINT}" if "api_key" in str(error).lower() else str(error))
        except (Exception, SystemExit):
            connection.send(f"agent.fn could not be made: {traceback.format_exc().rstrip()}")
        else:
            connection.send(None)
            _Forker(connection, program).run()


class _Forker:
    def __init__(self, connection: Connection, program: Program) -> None:
        self._connection, self._program = connection, program
        self._episodes: dict[int, _Episode] = {}  # by process id
        self._helpers = {child.pid for child in psutil.Process().children()}  # that the import has started
        self._selector = selectors.DefaultSelector()
        self._selector.register(connection, selectors.EVENT_READ)
        self._signals, self._signals_in = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._selector.register(self._signals, selectors.EVENT_READ)
        signal.set_wakeup_fd(self._signals_in, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *unused: None)
        signal.signal(signal.SIGTERM, lambda *unused: None)  # Slurm sends it to all, and the trainer decides
        _LIBC.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        self._file_limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (self._file_limits[1], self._file_limits[1]))
        gc.freeze()  # else an episode's first collection would copy all of these pages

    def run(self) -> None:
        try:
            while True:
                ready = [key for key, _ in self._selector.select()]
                for key in ready:
                    if key.data:
                        self._read_output(key.data, key.fd)
                if any(key.fd == self._signals for key in ready):
                    os.read(self._signals, 1 << 16)
                    self._reap()
                if self._connection.poll():
                    self._obey(self._connection.recv())
        finally:
            self._episodes, self._helpers = {}, set()
            while self._kill_orphans():
                with suppress(ChildProcessError):
                    os.wait()

    def _obey(self, order: Start | Signal) -> None:
        if isinstance(order, Signal):
            for pid in [pid for pid, episode in self._episodes.items() if episode.number == order.number]:
                self._signal(pid, order.signal)
            return
        (stdout, stdout_in), (stderr, stderr_in) = os.pipe(), os.pipe()
        episode = _Episode(order.number, stdout, stderr, os.memfd_create("returned"))
        if not (pid := os.fork()):
            self._be_episode(order.assignment, episode, stdout_in, stderr_in)
        self._episodes[pid] = episode
        for ours, theirs in ((stdout, stdout_in), (stderr, stderr_in)):
            os.close(theirs)
            os.set_blocking(ours, False)
            self._selector.register(ours, selectors.EVENT_READ, episode)

    def _signal(self, pid: int, kind: int) -> None:
        self._episodes[pid].is_winding_up = kind == signal.SIGTERM
        try:
            os.killpg(pid, kind)
        except ProcessLookupError:  # it has yet to make its group
            if self._episodes[pid].status is None:
                os.kill(pid, kind)
        self._reap()

    def _be_episode(self, assignment: Assignment, episode: _Episode, stdout: int, stderr: int) -> NoReturn:
        status = 1
        try:
            os.dup2(stdout, 1)
            os.dup2(stderr, 2)
            self._leave_forker([stdout, stderr, episode.stdout, episode.stderr])
            os.environ.update(assignment.endpoint.variables())
            with open(episode.returned, "wb") as returned:
                returned.write(self._program(assignment))
            status = 0
        except BaseException as error:
            traceback.print_exception(error)
        finally:
            with suppress(Exception):
                sys.stdout.flush()
            os._exit(status)

    def _leave_forker(self, descriptors: list[int]) -> None:
        os.setsid()
        _LIBC.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
        _LIBC.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.signal(signal.SIGTERM, lambda *unused: sys.exit("it was asked to end"))  # so `finally` runs
        self._connection.close()
        self._selector.close()
        others = [
            each for other in self._episodes.values() for each in (other.stdout, other.stderr, other.returned)
        ]
        for descriptor in (*descriptors, *others, self._signals, self._signals_in):
            os.close(descriptor)
        resource.setrlimit(resource.RLIMIT_NOFILE, self._file_limits)

    def _read_output(self, episode: _Episode, descriptor: int) -> None:
        with suppress(BlockingIOError):
            text = os.read(descriptor, 1 << 20)  # more than a pipe holds
            episode.output = (episode.output + text)[-_KEPT_BYTES:]
            if descriptor == episode.stdout:
                episode.printed = _last_line_onwards(episode.printed + text)
            if not text:
                self._stop_reading(descriptor)

    def _stop_reading(self, descriptor: int) -> None:
        with suppress(KeyError):
            self._selector.unregister(descriptor)

    def _reap(self) -> None:
        with suppress(ChildProcessError):
            while (found := os.waitpid(-1, os.WNOHANG))[0]:
                if found[0] in self._episodes:
                    self._episodes[found[0]].status = os.waitstatus_to_exitcode(found[1])
        over = [pid for pid, each in self._episodes.items() if each.status is not None]
        over = [pid for pid in over if not (self._episodes[pid].is_winding_up and _has_members(pid))]
        ended = list(map(self._episodes.pop, over))
        self._kill_orphans()
        for episode in ended:
            status = episode.status or 0
            for descriptor in (episode.stdout, episode.stderr):
                self._read_output(episode, descriptor)
                self._stop_reading(descriptor)
                os.close(descriptor)
            with open(episode.returned, "rb") as file:
                file.seek(0)
                output, last_line = (
                    text.decode(errors="replace") for text in (episode.output, episode.printed)
                )
                self._connection.send(Ended(episode.number, status, output, last_line.strip(), file.read()))

    def _kill_orphans(self) -> bool:
        """Their own children are adopted next, and go in the following round."""
        spared = self._episodes.keys() | self._helpers
        orphans = [child for child in psutil.Process().children() if child.pid not in spared]
        orphans = [child for child in orphans if os.getpgid(child.pid) not in self._episodes]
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


def _last_line_onwards(text: bytes) -> bytes:
    """From the start of the last line that is not blank, if that has no more than a MiB."""
    return text[text.rstrip().rfind(b"\n") + 1 :][-(1 << 20) :]
