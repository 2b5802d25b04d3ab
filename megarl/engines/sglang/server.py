"""One SGLang server process, and calls to it."""

import asyncio
import contextlib
import json
import multiprocessing
import os
import signal
import subprocess
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import aiohttp
import psutil

from megarl.compat.sglang_launcher import shared_files
from megarl.concurrency import event_loop, wait_for
from megarl.distributed.startup import loopback_only
from megarl.engines.protocol import EngineLost
from megarl.engines.sglang.launch import COMPAT, KEEP_ALIVE_SECONDS
from megarl.engines.sglang.replies import parse_reply
from megarl.errors import RunError
from megarl.processes.claimed_folder import claimed_folder, remove_with

_LOG_LINES_SHOWN = 12
_EXIT_SECONDS = 60  # a process that is stuck in the driver may never end


class Server:
    """The process ends when this one does, however that happens: it watches a pipe from here."""

    def __init__(self, port: int, key: str, log: Path, timeout: float) -> None:
        self._url = f"http://127.0.0.1:{port}"
        self._headers = {"Authorization": f"Bearer {key}"}
        self._log, self._timeout = log, timeout
        self._process: subprocess.Popen[bytes] | None = None
        self._folder = contextlib.ExitStack()
        self._files: set[Path] = set()  # in shared memory
        self._session: aiohttp.ClientSession | None = None
        self._probe: asyncio.Future[None] | None = None
        self._heard = self._generated = time.monotonic()
        self.lost: str | None = None

    def start(
        self, python: str, arguments: list[str], environment: Mapping[str, str], is_one_node: bool = True
    ) -> None:
        self._private = self._folder.enter_context(claimed_folder(Path("/dev/shm"), "megarl-sglang-"))
        if is_one_node:  # its ranks would meet in a store that listens on every interface
            meeting = {"SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{self._private}/store"}
            environment = {**environment, **loopback_only(), **meeting}
        self._log.parent.mkdir(parents=True, exist_ok=True)
        with self._log.open("ab") as log:
            self._process = subprocess.Popen(
                [python, "-P", "-u", COMPAT / "sglang_launcher.py"],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=environment,
                start_new_session=True,
                bufsize=0,
            )
        assert self._process.stdin
        settings = {"arguments": arguments, "authkey": multiprocessing.current_process().authkey.hex()}
        self._process.stdin.write(json.dumps(settings).encode() + b"\n")

    def wait_until_healthy(self) -> None:
        assert self._process
        deadline = time.monotonic() + self._timeout
        while self._process.poll() is None:
            is_healthy = wait_for(self._healthy(self._timeout))
            self._note_files(self._members())
            if is_healthy:
                return
            if time.monotonic() > deadline:
                raise RunError(
                    self._describe(f"was not healthy within rollout.timeout ({self._timeout:g} s)")
                )
            time.sleep(0.25)
        raise RunError(self._describe("exited while starting"))

    def stop(self) -> None:
        """A server that is frozen or half dead cannot clean up after itself, so this does."""
        self._close_session()
        if self._process is None:
            return
        members = self._members()
        self._note_files(members)
        process, self._process = self._process, None
        assert process.stdin
        process.stdin.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(0 if self.lost else 10)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        # Its children hold the GPUs' memory until they have ended, and the trainer may need that next.
        deadline = time.monotonic() + _EXIT_SECONDS
        while not all(map(_has_ended, members)) and time.monotonic() < deadline:
            time.sleep(0.02)
        self._folder.close()

    def _note_files(self, members: list[int]) -> None:
        """So that they are removed even if the server is killed together with this process."""
        if new := set(shared_files(members)) - self._files:
            self._files |= new
            remove_with(self._private, new)

    def call(self, path: str, **body: Any) -> Any:
        return wait_for(self.request(path, body))

    def attempt(self, path: str, method: str = "POST", **body: Any) -> Any:
        """None if the server is lost, for callers that other ranks wait for. A refusal still raises."""
        with contextlib.suppress(EngineLost):
            return wait_for(self.request(path, body if method == "POST" else None))
        return None

    async def generate(self, body: Mapping[str, Any], patience: float) -> Any:
        """Replies may rightly take long, so a silent server is judged by its health check."""
        request = asyncio.ensure_future(self.request("/generate", body))
        began = time.monotonic()
        try:
            while not await _ends_within(request, min(patience / 4, 10)):
                if time.monotonic() - max(began, self._generated) > self._timeout:
                    raise self._lose(f"has finished no request in rollout.timeout ({self._timeout:g} s)")
                if time.monotonic() - self._heard > patience / 4 and (not self._probe or self._probe.done()):
                    self._probe = asyncio.ensure_future(self._check_health(patience))
            self._generated = time.monotonic()
            return request.result()
        finally:
            request.cancel()

    async def _check_health(self, patience: float) -> None:
        began = time.monotonic()
        while not await self._healthy(patience) and self._heard < began and not self.lost:
            if time.monotonic() - began >= patience:
                self._lose(f"has stalled for rollout.stall_timeout ({patience:g} s)")
            await asyncio.sleep(0.25)

    async def _healthy(self, seconds: float) -> bool:
        with contextlib.suppress(TimeoutError, aiohttp.ClientError):
            return (await self._exchange("/health", None, seconds))[0] == 200
        return False

    async def request(self, path: str, body: Mapping[str, Any] | None) -> Any:
        if self.lost:
            raise EngineLost(self.lost)
        try:
            status, reply = await self._exchange(path, body, None if path == "/generate" else self._timeout)
        except TimeoutError as error:
            raise self._lose(f"did not answer {path} within rollout.timeout ({self._timeout:g} s)") from error
        except (aiohttp.ClientError, json.JSONDecodeError) as error:  # or a reply that was cut short
            raise self._lose(f"is gone ({path}: {error})") from error
        if status != 200:
            refusal = f"refused {path} with status {status}: {str(reply).strip()[:500]}"
            raise self._lose(refusal) if status >= 500 else RunError(self._describe(refusal))
        return reply

    async def _exchange(
        self, path: str, body: Mapping[str, Any] | None, seconds: float | None
    ) -> tuple[int, Any]:
        """POSTs `body`, or GETs."""
        method, timeout = "GET" if body is None else "POST", aiohttp.ClientTimeout(seconds)
        if self._session is None:
            if self.lost:  # a health check that was under way must not open a new session
                raise aiohttp.ClientConnectionError(self.lost)
            # We drop idle connections long before the server would, so none is closed under a request.
            connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_ALIVE_SECONDS / 100)
            self._session = aiohttp.ClientSession(self._url, connector=connector, headers=self._headers)
        async with self._session.request(method, path, json=body, timeout=timeout) as response:
            content = await response.read()
        if response.status == 200 and path != "/abort_request":  # which is answered without the scheduler
            self._heard = time.monotonic()
        if response.content_type != "application/json":
            return response.status, content.decode(errors="replace")
        return response.status, parse_reply(content)

    def _close_session(self) -> None:
        session, self._session = self._session, None
        if session and event_loop().is_running():  # on this thread or another
            asyncio.run_coroutine_threadsafe(session.close(), event_loop())
        elif session:
            wait_for(session.close())

    def _lose(self, what: str) -> EngineLost:
        self.lost = self.lost or self._describe(what)
        self.stop()  # the trainer may be about to need its memory
        return EngineLost(self.lost)

    def _members(self) -> list[int]:
        """Its process group, which holds its children also after it has died."""
        members = []
        for pid in psutil.pids():
            with contextlib.suppress(OSError):
                if self._process and os.getpgid(pid) == self._process.pid:
                    members.append(pid)
        return members

    def _describe(self, what: str) -> str:
        ending = []
        with contextlib.suppress(OSError), self._log.open("rb") as log:
            log.seek(max(0, self._log.stat().st_size - 4096))
            ending = log.read().decode(errors="replace").splitlines()[-_LOG_LINES_SHOWN:]
        return "\n  ".join([f"SGLang {what}. {self._log} ends:", *ending])


async def _ends_within(task: asyncio.Future[Any], seconds: float) -> bool:
    await asyncio.wait([task], timeout=seconds)
    return task.done()


def _has_ended(pid: int) -> bool:
    """A zombie holds nothing once its other threads are gone, and a container may never reap it."""
    try:
        process = psutil.Process(pid)
        return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1
    except psutil.NoSuchProcess:
        return True
