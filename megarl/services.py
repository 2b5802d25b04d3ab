"""What a judge and a remote teacher share: calls to a server, which wait when that server asks for it."""

import asyncio
import os
import re
import time
import urllib.request
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from itertools import count
from typing import Any
from urllib.parse import urlsplit

from megarl.errors import UserError
from megarl.outcomes import Cause, Failure
from megarl.processes.retries import backoff_seconds

_PASSING = (408, 409, 425, 429)  # any other 4xx would come again


def key_in(variable: str, setting: str) -> str:
    if not (key := os.environ.get(variable, "").strip()):
        raise UserError(f"{setting} must name an environment variable that is set")
    return key


class Poster:
    """Calls to one server, which all wait when it asks one of them to."""

    def __init__(self, name: str, key: str) -> None:
        self._name, self._key = name, key
        self._session: Any = None
        self._not_before = 0.0

    async def post(self, url: str, body: Mapping[str, Any] | None) -> str:
        """Without a `body`, it is a GET."""
        import aiohttp  # only where it is used, as each grading process would load it

        # Without `trust_env`, which would also send the passwords in `.netrc`.
        self._session = self._session or aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(total=None),  # `reward.timeout` applies
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
        )
        for waits in count():
            while (wait := self._not_before - time.monotonic()) > 0:
                await asyncio.sleep(wait)
            async with self._session.request(
                "GET" if body is None else "POST", url, json=body, allow_redirects=False, proxy=_proxy(url)
            ) as response:
                text = await response.text(errors="replace")
            if response.status == 200:
                return str(text)
            pause = _requested_pause(response.headers) if response.status in (429, 503) else None
            if pause is None and (response.status != 429 or "insufficient_quota" in text):
                break
            pause = backoff_seconds(waits) if pause is None else max(pause, 0.1)
            self._not_before = max(self._not_before, time.monotonic() + pause)
        shown = text.replace(self._key, "<masked>") if self._key else text
        cause = Cause.RAISED if response.status >= 500 or response.status in _PASSING else Cause.MISUSED
        raise Failure(cause, f"{self._name} answered with status {response.status}: {shown[:300]}")

    async def close(self) -> None:
        if self._session:
            await self._session.close()


def _proxy(url: str) -> str | None:
    parts = urlsplit(url)
    return (
        None if urllib.request.proxy_bypass(parts.netloc) else urllib.request.getproxies().get(parts.scheme)
    )


def _requested_pause(headers: Mapping[str, str]) -> float | None:
    """In seconds. `Retry-After` holds seconds or a date."""
    for name, unit in (("retry-after-ms", 0.001), ("Retry-After", 1)):
        if re.fullmatch(r"\d+(\.\d+)?", headers.get(name, "").strip()):
            return float(headers[name]) * unit
    with suppress(ValueError):
        return parsedate_to_datetime(headers.get("Retry-After", "")).timestamp() - time.time()
    return None
