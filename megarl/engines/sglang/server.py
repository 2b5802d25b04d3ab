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
    """An SGLang server process and its HTTP client. The server watches a pipe, and exits when we do."""

    def __init__(self, port: int, key: str, log: Path, timeout: float) -> None:
        self._url = f"http://127.0.0.1:{port}"
        self._headers = {"Authorization": f"Bearer {key}"}
        self._log, self._timeout = log, timeout
        self._process: subprocess.Popen[bytes] | None = None
        self._cleanup = contextlib.ExitStack()
        self._shm_folder: Path | None = None  # claimed when the server starts
        self._files: set[Path] = set()  # the server's files in shared memory
        self._session: aiohttp.ClientSession | None = None
        self._probe: asyncio.Future[None] | None = None
        self._last_reply = self._last_completion = time.monotonic()
        self.lost: str | None = None

    def start(
        self, python: str, arguments: list[str], environment: Mapping[str, str], is_one_node: bool = True
    ) -> None:
        self._shm_folder = self._cleanup.enter_context(claimed_folder(Path("/dev/shm"), "megarl-sglang-"))
        if is_one_node:  # otherwise its ranks would meet in a store that listens on every interface
            file_store = {"SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{self._shm_folder}/store"}
            environment = {**environment, **loopback_only(), **file_store}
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
            self._register_shared_files(self._group_pids())
            if is_healthy:
                return
            if time.monotonic() > deadline:
                problem = f"was not healthy within rollout.timeout ({self._timeout:g} s)"
                raise RunError(self._describe(problem))
            time.sleep(0.25)
        raise RunError(self._describe("exited while starting"))

    def stop(self) -> None:
        """Ends the server and removes its files, which a frozen or half-dead server cannot do itself."""
        self._close_session()
        if self._process is None:
            return
        pids = self._group_pids()
        self._register_shared_files(pids)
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
        while not all(map(_has_ended, pids)) and time.monotonic() < deadline:
            time.sleep(0.02)
        self._cleanup.close()

    def _register_shared_files(self, pids: list[int]) -> None:
        """Registers the server's shared-memory files for removal, even if both processes are killed."""
        assert self._shm_folder
        if new := set(shared_files(pids)) - self._files:
            self._files |= new
            remove_with(self._shm_folder, new)

    def call(self, path: str, **body: Any) -> Any:
        return wait_for(self.request(path, body))

    def attempt(self, path: str, method: str = "POST", **body: Any) -> Any:
        """Like `call`, but None if the server is lost, as other ranks wait. A refusal still raises."""
        with contextlib.suppress(EngineLost):
            return wait_for(self.request(path, body if method == "POST" else None))
        return None

    async def generate(self, body: Mapping[str, Any], stall_timeout: float) -> Any:
        """Calls `/generate`. A reply may rightly take long, so a silent server gets a health check."""
        request = asyncio.ensure_future(self.request("/generate", body))
        began = time.monotonic()
        try:
            while True:
                await asyncio.wait([request], timeout=min(stall_timeout / 4, 10))
                if request.done():
                    self._last_completion = time.monotonic()
                    return request.result()
                if time.monotonic() - max(began, self._last_completion) > self._timeout:
                    raise self._mark_lost(f"has finished no request in rollout.timeout ({self._timeout:g} s)")
                is_silent = time.monotonic() - self._last_reply > stall_timeout / 4
                if is_silent and (not self._probe or self._probe.done()):
                    self._probe = asyncio.ensure_future(self._check_health(stall_timeout))
        finally:
            request.cancel()

    async def _check_health(self, stall_timeout: float) -> None:
        began = time.monotonic()
        while not await self._healthy(stall_timeout) and self._last_reply < began and not self.lost:
            if time.monotonic() - began >= stall_timeout:
                self._mark_lost(f"has stalled for rollout.stall_timeout ({stall_timeout:g} s)")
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
            problem = f"did not answer {path} within rollout.timeout ({self._timeout:g} s)"
            raise self._mark_lost(problem) from error
        except (aiohttp.ClientError, json.JSONDecodeError) as error:  # or a reply that was cut short
            raise self._mark_lost(f"is gone ({path}: {error})") from error
        if status != 200:
            refusal = f"refused {path} with status {status}: {str(reply).strip()[:500]}"
            raise self._mark_lost(refusal) if status >= 500 else RunError(self._describe(refusal))
        return reply

    async def _exchange(
        self, path: str, body: Mapping[str, Any] | None, seconds: float | None
    ) -> tuple[int, Any]:
        """POSTs `body`, or GETs if it is None. Returns the status and the parsed reply."""
        method, timeout = "GET" if body is None else "POST", aiohttp.ClientTimeout(seconds)
        if self._session is None:
            if self.lost:  # a health check that was under way must not open a new session
                raise aiohttp.ClientConnectionError(self.lost)
            # We drop idle connections long before the server would, so none is closed under a request.
            connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_ALIVE_SECONDS / 100)
            self._session = aiohttp.ClientSession(self._url, connector=connector, headers=self._headers)
        async with self._session.request(method, path, json=body, timeout=timeout) as response:
            content = await response.read()
        if response.status == 200 and path != "/abort_request":  # an abort bypasses the scheduler
            self._last_reply = time.monotonic()
        if response.content_type != "application/json":
            return response.status, content.decode(errors="replace")
        return response.status, parse_reply(content)

    def _close_session(self) -> None:
        session, self._session = self._session, None
        if session and event_loop().is_running():  # on this thread or another
            asyncio.run_coroutine_threadsafe(session.close(), event_loop())
        elif session:
            wait_for(session.close())

    def _mark_lost(self, what: str) -> EngineLost:
        self.lost = self.lost or self._describe(what)
        self.stop()  # the trainer may be about to need its memory
        return EngineLost(self.lost)

    def _group_pids(self) -> list[int]:
        """The server's process group, which includes its children even after the server has died."""
        pids = []
        for pid in psutil.pids():
            with contextlib.suppress(OSError):
                if self._process and os.getpgid(pid) == self._process.pid:
                    pids.append(pid)
        return pids

    def _describe(self, what: str) -> str:
        tail = []
        with contextlib.suppress(OSError), self._log.open("rb") as log:
            log.seek(max(0, self._log.stat().st_size - 4096))
            tail = log.read().decode(errors="replace").splitlines()[-_LOG_LINES_SHOWN:]
        return "\n  ".join([f"SGLang {what}. {self._log} ends:", *tail])


def _has_ended(pid: int) -> bool:
    """A zombie holds nothing once its other threads are gone, and a container may never reap it."""
    try:
        process = psutil.Process(pid)
        return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1
    except psutil.NoSuchProcess:
        return True
