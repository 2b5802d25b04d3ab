"""What a judge and a remote teacher share: waiting when a server asks for it, and trying again."""

import asyncio
import random
import re
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any, TypeVar

from megarl.children.serving import CallFailed

T = TypeVar("T")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 30.0  # seconds before a retry
_JITTER = random.Random()


async def with_retries(attempt: Callable[[], Awaitable[T]], retries: int) -> T:
    """Raises `CallFailed` if the last try fails too."""
    for tried in range(retries):
        try:
            return await attempt()
        except CallFailed:
            pause = min(_FIRST_PAUSE * 2 ** min(tried, 10), _LONGEST_PAUSE)
            await asyncio.sleep(pause * _JITTER.uniform(0.5, 1.5))
    return await attempt()


class Poster:
    """Calls to one server, which all wait when it asks one of them to."""

    def __init__(self, name: str, key: str) -> None:
        self._name, self._key = name, key
        self._session: Any = None
        self._not_before = 0.0

    async def post(self, url: str, body: Mapping[str, Any]) -> str:
        import aiohttp  # only where it is used, as each grading process would load it

        self._session = self._session or aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(total=None),  # `reward.timeout` applies
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            trust_env=True,
        )
        while True:
            while (wait := self._not_before - time.monotonic()) > 0:
                await asyncio.sleep(wait)
            async with self._session.post(url, json=body, allow_redirects=False) as response:
                text = await response.text(errors="replace")
            if response.status == 200:
                return str(text)
            pause = _seconds_until(response.headers.get("Retry-After", ""))
            if pause is None or response.status not in (429, 503):
                shown = text.replace(self._key, "<masked>") if self._key else text
                raise ConnectionError(f"{self._name} answered with status {response.status}: {shown[:300]}")
            self._not_before = max(self._not_before, time.monotonic() + max(pause, 0.1))

    async def close(self) -> None:
        if self._session:
            await self._session.close()


def _seconds_until(retry_after: str) -> float | None:
    """The header holds seconds or a date."""
    if re.fullmatch(r"\d+(\.\d+)?", retry_after.strip()):
        return float(retry_after)
    with suppress(ValueError):
        return parsedate_to_datetime(retry_after).timestamp() - time.time()
    return None
