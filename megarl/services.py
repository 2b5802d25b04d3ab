"""The HTTP client of the LLM judge and the remote teacher, which respects a server's rate limits."""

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

_TRANSIENT_STATUSES = (408, 409, 425, 429)  # a retry cannot fix any other 4xx


def read_api_key(variable: str, setting: str) -> str:
    if not (key := os.environ.get(variable, "").strip()):
        raise UserError(f"{setting} must name an environment variable that is set")
    return key


class ServiceClient:
    """An HTTP client for one server. When the server rate-limits one request, all requests wait."""

    def __init__(self, name: str, key: str) -> None:
        self._name, self._key = name, key
        self._session: Any = None
        self._not_before = 0.0

    async def post(self, url: str, body: Mapping[str, Any] | None) -> str:
        """POSTs `body` as JSON, or sends a GET if it is None. Returns the text of the response."""
        import aiohttp  # imported late, or every grader process would load it

        # `trust_env` stays off, because it would also send the passwords in `.netrc`.
        self._session = self._session or aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(total=None),  # `reward.timeout` applies
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
        )
        for attempt in count():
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
            pause = backoff_seconds(attempt) if pause is None else max(pause, 0.1)
            self._not_before = max(self._not_before, time.monotonic() + pause)
        shown = text.replace(self._key, "<masked>") if self._key else text
        is_transient = response.status >= 500 or response.status in _TRANSIENT_STATUSES
        cause = Cause.RAISED if is_transient else Cause.MISUSED
        raise Failure(cause, f"{self._name} answered with status {response.status}: {shown[:300]}")

    async def close(self) -> None:
        if self._session:
            await self._session.close()


def _proxy(url: str) -> str | None:
    scheme, host = urlsplit(url)[:2]
    return None if urllib.request.proxy_bypass(host) else urllib.request.getproxies().get(scheme)


def _requested_pause(headers: Mapping[str, str]) -> float | None:
    """The seconds that the server asks us to wait. `Retry-After` holds either seconds or a date."""
    for name, unit in (("retry-after-ms", 0.001), ("Retry-After", 1)):
        if re.fullmatch(r"\d+(\.\d+)?", headers.get(name, "").strip()):
            return float(headers[name]) * unit
    with suppress(ValueError):
        return parsedate_to_datetime(headers.get("Retry-After", "")).timestamp() - time.time()
    return None
