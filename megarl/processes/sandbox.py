"""The sandbox: confined processes for any code that evaluates a model's text.

They are forked from a dedicated server, which lacks this process's environment variables and never sees any
work, so a confined process's memory holds only what is sent to it. It receives pickles but answers in JSON,
since its output is untrusted. The methods here block, and any thread may call them.
"""

import json
import os
import pickle
import socket
import threading
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from megarl.errors import UserError
from megarl.outcomes import Cause, Failure, Owner
from megarl.processes.confinement import Confinement, ResourceLimits
from megarl.processes.fork_server import IMPORT_SECONDS, ForkServer, import_modules
from megarl.processes.output import Ended

T = TypeVar("T")

_PASSED_VARIABLES = ("HOME", "LD_LIBRARY_PATH", "PYTHONHOME")
_SET_VARIABLES = {"PATH": os.defpath, "PYTHONUTF8": "1", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
_POLL_SECONDS = 0.05
_MAX_STRETCH = 10  # a busy machine extends a deadline by at most this factor
_MAX_ANSWER_BYTES = 16 << 20
_MAX_FILES, _MAX_BYTES = 1000, 256 << 20  # in its scratch folder


class Channel:
    """A confined process's side of its connection."""

    def __init__(self, descriptor: int) -> None:
        self._reading, self._writing = open(descriptor, "rb"), open(os.dup(descriptor), "w")  # noqa: SIM115

    def receive(self) -> Any:
        return pickle.load(self._reading)

    def answer(self, value: Any) -> None:
        print(json.dumps(value), file=self._writing, flush=True)


class Confined:
    """A confined process, which has `modules` imported and runs `function(channel, *descriptors)`."""

    def __init__(
        self,
        modules: Sequence[str],
        function: Callable[..., None],
        limits: ResourceLimits,
        streams: Mapping[int, int] | None = None,
        descriptors: Sequence[int] = (),
    ) -> None:
        """`streams` maps any of 0, 1 and 2 to a file descriptor. The rest go to /dev/null."""
        sandbox = _shared_server(*modules)
        self._socket, child_end = socket.socketpair()
        with child_end, open(os.devnull, "r+b") as devnull:
            standard = [(streams or {}).get(stream, devnull.fileno()) for stream in range(3)]
            task = partial(_run_confined, function, limits)
            self._process = sandbox.start(task, [child_end.fileno(), *standard, *descriptors])
        self._is_ready = False

    def close(self) -> None:
        self._process.kill()
        self._socket.close()

    def send(self, value: Any) -> None:
        if not self._is_ready:
            self._wait_until_confined()
        self._socket.settimeout(IMPORT_SECONDS)
        with suppress(ConnectionError):  # `receive` reports how the process ended
            self._socket.sendall(pickle.dumps(value))

    def receive(self, deadline: "Deadline") -> Any:
        """Returns the next answer. Raises `Failure` if the process ends first, or exceeds a limit."""
        self._socket.settimeout(_POLL_SECONDS)
        line = bytearray()
        while not line.endswith(b"\n") and len(line) <= _MAX_ANSWER_BYTES:
            deadline.check()
            with suppress(TimeoutError):
                try:
                    received = self._socket.recv(1 << 20)
                except ConnectionError:
                    received = b""
                if not received:
                    raise self.wait(deadline).as_failure()
                line += received
        try:
            return json.loads(line)
        except (ValueError, RecursionError):
            raise Failure(Cause.CRASHED, "its answer is too long, or is no JSON") from None

    def wait(self, deadline: "Deadline") -> Ended:
        while True:
            with suppress(TimeoutError):
                return self._process.ended.result(_POLL_SECONDS)
            deadline.check()

    def run_queue_seconds(self) -> float:
        with suppress(OSError):
            return int(Path(f"/proc/{self._process.pid}/schedstat").read_text().split()[1]) / 1e9
        return 0.0

    def check_folder(self) -> None:
        files = size = 0
        pending = [self._process.scratch]
        while pending and files <= _MAX_FILES and size <= _MAX_BYTES:
            try:
                for entry in os.scandir(pending.pop()):
                    files, size = files + 1, size + entry.stat(follow_symlinks=False).st_size
                    if entry.is_dir(follow_symlinks=False):
                        pending.append(entry.path)
            except (FileNotFoundError, NotADirectoryError):  # the process has just removed it
                continue
            except OSError as error:
                raise Failure(Cause.CRASHED, f"it hid files in its folder: {error.strerror}") from error
        if files > _MAX_FILES or size > _MAX_BYTES:
            raise Failure(Cause.CRASHED, f"it wrote over {_MAX_FILES:,} files or {_MAX_BYTES >> 20} MiB")

    def _wait_until_confined(self) -> None:
        """Waits for the sandbox to start. A failure up to that point is not the model's fault."""
        try:
            problem = self.receive(Deadline(IMPORT_SECONDS))
        except Failure as failure:
            raise (failure if failure.cause is Cause.KILLED else Failure(Cause.LOST, str(failure))) from None
        if problem:
            raise UserError(f"the sandbox for a model's text does not start here: {problem}")
        self._is_ready = True


class Deadline:
    """A wall-time limit, which excludes the time that `processes` spend waiting for a core."""

    def __init__(self, seconds: float, *processes: Confined) -> None:
        self._seconds, self._processes = seconds, processes
        self._began = self._checked = time.monotonic()
        self._waited_before = self._waited()

    def check(self) -> None:
        """Raises `Failure` if the time is up, or if a process has overfilled its scratch folder."""
        now = time.monotonic()
        if now - self._checked < _POLL_SECONDS:
            return
        self._checked, elapsed = now, now - self._began
        if max(elapsed - (self._waited() - self._waited_before), elapsed / _MAX_STRETCH) > self._seconds:
            raise Failure(Cause.TIMED_OUT, f"it ran for more than {self._seconds:g} s")
        for process in self._processes:
            process.check_folder()

    def _waited(self) -> float:
        return sum(process.run_queue_seconds() for process in self._processes)


_shared: dict[tuple[str, ...], ForkServer] = {}
_starting = threading.Lock()
os.register_at_fork(after_in_child=_shared.clear)  # a fork lacks the sandboxes' threads


def _shared_server(*modules: str) -> ForkServer:
    """The sandbox's server that has `modules` imported. It starts on first use and ends with this process."""
    with _starting:
        if modules not in _shared:
            passed = {name: os.environ[name] for name in _PASSED_VARIABLES if name in os.environ}
            server = ForkServer(partial(_prepare, modules), passed | _SET_VARIABLES)
            server.wait_until_prepared("the sandbox")
            _shared[modules] = server
        return _shared[modules]


class ConfinedObject:
    """An object that lives in a confined process. Its methods must return JSON values."""

    def __init__(self, modules: Sequence[str], limits: ResourceLimits, cls: type, *arguments: Any) -> None:
        self._process = Confined(modules, _serve_object, limits)
        try:
            self._ask((cls, arguments), IMPORT_SECONDS)
        except BaseException:
            self.close()
            raise

    def call(self, method: str, *arguments: Any, seconds: float) -> Any:
        """May raise `Failure`. The object is then unusable, unless the method merely raised an error."""
        return self._ask((method, arguments), seconds)

    def close(self) -> None:
        self._process.close()

    def _ask(self, request: Any, seconds: float) -> Any:
        self._process.send(request)
        match self._process.receive(Deadline(seconds, self._process)):
            case {"returned": result}:
                return result
            case {"raised": str() as detail}:
                raise Failure(Cause.RAISED, detail)
        raise Failure(Cause.CRASHED, "its answer makes no sense")


def retry_if_killed(evaluate: Callable[..., T], *arguments: Any) -> T:
    """Calls `evaluate`, and repeats it while an outside signal, and not the model, causes its `Failure`."""
    repeats = 0
    while True:
        try:
            return evaluate(*arguments)
        except Failure as failure:
            if failure.owner(acts_for_policy=True, repeats=repeats) is not Owner.STOP:
                raise
            repeats += 1


def _prepare(modules: Sequence[str]) -> Confinement:
    import_modules(*modules)
    return Confinement()


def _run_confined(
    function: Callable[..., None], limits: ResourceLimits, confinement: Confinement, *descriptors: int
) -> None:
    connection, *others = descriptors
    channel = Channel(connection)
    for stream, descriptor in enumerate(others[:3]):
        os.dup2(descriptor, stream)
        os.close(descriptor)
    try:
        confinement.apply(limits)
    except OSError as error:
        channel.answer(str(error))
        return
    channel.answer(None)
    function(channel, *others[3:])


def _serve_object(channel: Channel) -> None:
    instance = None
    with suppress(EOFError):
        while True:
            target, arguments = channel.receive()
            try:
                if isinstance(target, str):
                    channel.answer({"returned": getattr(instance, target)(*arguments)})
                else:
                    instance = target(*arguments)
                    channel.answer({"returned": None})
            except BaseException:
                channel.answer({"raised": traceback.format_exc().rstrip()})
