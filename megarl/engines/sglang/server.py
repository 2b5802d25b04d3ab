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

from megarl.engines.sglang.launch import COMPAT
from megarl.errors import RunError

_LOG_LINES_SHOWN = 12


class Server:
    """The process ends when this one does, however that happens: it watches a pipe from here."""

    def __init__(self, port: int, key: str, log: Path, timeout: float) -> None:
        self._url = f"http://127.0.0.1:{port}"
        self._headers = {"Authorization": f"Bearer {key}"}
        self._log, self._timeout = log, timeout
        self._process: subprocess.Popen[bytes] | None = None

    def start(self, python: str, arguments: list[str], environment: Mapping[str, str]) -> None:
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
            with contextlib.suppress(RunError):
                asyncio.run(self.request("/health", None))
                return
            if time.monotonic() > deadline:
                raise self._failure(f"was not healthy within rollout.timeout ({self._timeout:g} s)")
            time.sleep(0.25)
        raise self._failure("exited while starting")

    def stop(self) -> None:
        if self._process is None:
            return
        process, self._process = self._process, None
        assert process.stdin
        process.stdin.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(10)
        with contextlib.suppress(ProcessLookupError):  # a frozen server cannot end itself
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()

    def call(self, path: str, **body: Any) -> Any:
        return asyncio.run(self.request(path, body))

    def get(self, path: str) -> Any:
        return asyncio.run(self.request(path, None))

    async def request(self, path: str, body: Mapping[str, Any] | None) -> Any:
        """POSTs `body`, or GETs. Anything but success is a `RunError`."""
        method, timeout = "GET" if body is None else "POST", aiohttp.ClientTimeout(self._timeout)
        try:
            async with aiohttp.request(
                method, self._url + path, json=body, headers=self._headers, timeout=timeout
            ) as response:
                text = await response.text()
        except TimeoutError as error:
            raise self._failure(
                f"did not answer {path} within rollout.timeout ({self._timeout:g} s)"
            ) from error
        except aiohttp.ClientError as error:
            raise self._failure(f"is gone ({path}: {error})") from error
        if response.status != 200:
            raise self._failure(f"refused {path} with status {response.status}: {text.strip()[:500]}")
        return json.loads(text) if response.content_type == "application/json" else text

    def _failure(self, what: str) -> RunError:
        ending = []
        with contextlib.suppress(OSError), self._log.open("rb") as log:
            log.seek(max(0, self._log.stat().st_size - 4096))
            ending = log.read().decode(errors="replace").splitlines()[-_LOG_LINES_SHOWN:]
        return RunError("\n  ".join([f"SGLang {what}. {self._log} ends:", *ending]))
