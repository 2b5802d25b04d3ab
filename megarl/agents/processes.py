"""The trainer's handle on the forker. Threads do the talking, so a stuck one never blocks the event loop."""

import asyncio
import itertools
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Collection, Mapping
from concurrent.futures import Future
from contextlib import suppress
from multiprocessing.connection import Pipe

from megarl.agents.config import AgentConfig
from megarl.agents.forker import Ended, Signal, Start
from megarl.agents.programs import Assignment
from megarl.concurrency import DaemonThreads
from megarl.errors import UserError
from megarl.masking import is_secret, masked

_IMPORT_SECONDS = 300
_GRACE_SECONDS = 3  # between SIGTERM and SIGKILL


def agent_environment(inherited: Mapping[str, str], passed: Collection[str], host: str) -> dict[str, str]:
    """Without what is named like a secret, or is a URL that holds one."""
    if missing := [name for name in passed if name not in inherited]:
        raise UserError(f"agent.pass_env names {missing[0]}, which is not set")
    environment = {
        name: value
        for name, value in inherited.items()
        if name in passed or not (is_secret(name) or masked(value) != value)
    }
    environment.setdefault("PYTHONUNBUFFERED", "1")  # or a killed agent's output would be lost
    environment.setdefault("OPENAI_AGENTS_DISABLE_TRACING", "1")  # it would send episodes to OpenAI
    direct = ",".join(filter(None, [inherited.get("no_proxy") or inherited.get("NO_PROXY"), host]))
    return environment | {"no_proxy": direct, "NO_PROXY": direct}


class Forker:
    def __init__(self, config: AgentConfig, environment: Mapping[str, str]) -> None:
        self._connection, theirs = Pipe()
        # The path is set inside, so that a command which has its own Python does not inherit it.
        paths = list(map(os.path.abspath, sys.path))
        program = f"import sys; sys.path[:] = {paths!r}; from megarl.agents.forker import serve; "
        program += f"serve({theirs.fileno()})"
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", program],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=environment,
                start_new_session=True,
            )
        self._key, self._numbers, self._lock = config.key, itertools.count(), threading.Lock()
        self._loaded: Future[str | None] = Future()  # with the problem, if there is one
        self._open: dict[int, Future[Ended]] = {}
        self.is_lost = False
        self._sender = DaemonThreads(limit=1)
        self._sender.submit(self._connection.send, config)
        threading.Thread(target=self._listen, daemon=True).start()

    def wait_until_loaded(self) -> None:
        try:
            problem = self._loaded.result(_IMPORT_SECONDS)
        except TimeoutError:
            problem = f"{self._key} was not imported within {_IMPORT_SECONDS} s"
        if problem:
            raise UserError(problem)

    def start(self, assignment: Assignment) -> "AgentProcess":
        number, ended = next(self._numbers), Future[Ended]()
        ended.set_running_or_notify_cancel()
        with self._lock:
            self._open[number] = ended
        self._sender.submit(self._connection.send, Start(number, assignment))
        if self.is_lost:
            self._end_all()
        return AgentProcess(self, number, asyncio.wrap_future(ended))

    def signal(self, number: int, kind: int) -> None:
        self._sender.submit(self._connection.send, Signal(number, kind))

    def close(self) -> None:
        """The forker kills all that it has started, and exits."""
        self._sender.shutdown(cancel_futures=True)
        with (
            suppress(OSError),
            socket.fromfd(self._connection.fileno(), socket.AF_UNIX, socket.SOCK_STREAM) as ours,
        ):
            ours.shutdown(socket.SHUT_RDWR)
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_GRACE_SECONDS if self._loaded.done() else 0)
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def _listen(self) -> None:
        with suppress(EOFError, OSError):
            self._loaded.set_result(self._connection.recv())
            while True:
                ended = self._connection.recv()
                with self._lock:
                    self._open.pop(ended.number).set_result(ended)
        if not self._loaded.done():
            self._loaded.set_result(f"{self._key}: the process that imports it has died")
        self.is_lost = True
        self._end_all()

    def _end_all(self) -> None:
        with self._lock:
            for number, ended in self._open.items():
                ended.set_result(
                    Ended(number, -signal.SIGKILL, "the process that starts all agents has died")
                )
            self._open.clear()


class AgentProcess:
    def __init__(self, forker: Forker, number: int, ended: asyncio.Future[Ended]) -> None:
        self._forker, self._number, self.ended = forker, number, ended

    async def end(self) -> Ended:
        """If it still runs, it gets a moment to clean up."""
        try:
            if not self.ended.done():
                self._forker.signal(self._number, signal.SIGTERM)
                await asyncio.wait([self.ended], timeout=_GRACE_SECONDS)
        finally:
            if not self.ended.done():
                self._forker.signal(self._number, signal.SIGKILL)
        return await self.ended
