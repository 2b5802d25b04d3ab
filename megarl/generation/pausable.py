"""Wraps an engine so that it can be paused for a weight sync while episodes are in progress.

- Requests reach the engine only while it is resumed, and the weights change only while it is paused.
- `pause` returns when no request is in the engine. A turn that it interrupts continues after `resume`.
- Losing the engine pauses it, and the lost requests are sent again after `resume`. No episode notices.
- Its state is touched only on the event loop.
"""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

import numpy as np

from megarl.columns import WEIGHT_VERSIONS
from megarl.engines.protocol import Completion, EngineLost, Generator, Request
from megarl.generation.cache_use import CacheMeter, CacheUse

# An interruption can overtake its request on the way to a server, so it is repeated this often.
_INTERRUPT_RETRY_SECONDS = 0.2


class RequestRejected(Exception):
    """Ends an episode that is no longer wanted. Its environment is closed as usual."""


class PausableEngine:
    """A `Generator` that holds requests back while it is paused. It begins paused."""

    def __init__(self, engine: Generator, group_size: int, stamps_versions: bool = False) -> None:
        self._engine, self._stamps_versions = engine, stamps_versions
        self.leaders, self.lockstep = engine.leaders, engine.lockstep
        self.has_lost_engine = False
        self._version: int | None = 0  # None while it rejects requests
        self._is_resumed, self._is_empty = asyncio.Event(), asyncio.Event()
        self._is_empty.set()
        self._running: dict[tuple[int, ...], Request] = {}
        self._tokens, self._busy_seconds, self._counted_until = 0, 0.0, 0.0
        self._meter = CacheMeter(group_size)

    @property
    def cache_tokens(self) -> int | None:
        return self._engine.cache_tokens

    async def resume(self, version: int) -> None:
        """Lets requests through. The engine holds the weights of `version`."""
        self._update_timers()
        self._version, self.has_lost_engine = version, False
        self._is_resumed.set()

    async def reject_requests(self) -> None:
        """Until `resume`, every request raises `RequestRejected`."""
        await self.pause()
        self._version = None
        self._is_resumed.set()

    async def pause(self) -> None:
        self._update_timers()
        self._is_resumed.clear()
        while self._running:
            await asyncio.gather(*map(self.interrupt, list(self._running.values())))
            with suppress(TimeoutError):
                await asyncio.wait_for(self._is_empty.wait(), _INTERRUPT_RETRY_SECONDS)

    async def take_usage(self) -> dict[str, float]:
        """The tokens sampled since the last call, and the seconds with a request in the engine."""
        self._update_timers()
        usage = {"tokens": self._tokens, "busy_seconds": self._busy_seconds}
        self._tokens, self._busy_seconds = 0, 0.0
        return usage

    def take_cache_use(self, tokens_per_second: float) -> tuple[CacheUse, int]:
        """Returns the KV cache use since the last call, and the tokens that the cache holds now."""
        self._update_timers()
        return self._meter.take(), self._meter.held(tokens_per_second)

    @contextmanager
    def episode(self, episode_id: int) -> Iterator[None]:
        self._update_timers()
        with self._engine.episode(episode_id), self._meter.episode(episode_id):
            try:
                yield
            finally:
                self._update_timers()

    def rest(self) -> None:
        self._engine.rest()

    async def interrupt(self, request: Request) -> None:
        with suppress(EngineLost):  # the request raises it too
            await self._engine.interrupt(request)

    async def generate(self, request: Request) -> Completion:
        while True:
            while not self._is_resumed.is_set():
                await self._is_resumed.wait()
            if self._version is None:
                raise RequestRejected
            try:
                return await self._send(request, self._version)
            except EngineLost:
                self.has_lost_engine = True
                self._is_resumed.clear()

    async def _send(self, request: Request, version: int) -> Completion:
        self._update_timers()
        self._running[request.order] = request
        self._is_empty.clear()
        self._meter.note_sent(request)
        sampled = 0
        try:
            completion = await self._engine.generate(request)
            sampled = len(completion.token_ids)
        finally:
            self._update_timers()
            self._meter.note_returned(request, sampled)
            del self._running[request.order]
            if not self._running:
                self._is_empty.set()
        self._tokens += sampled
        if not self._stamps_versions:
            return completion
        versions = np.full(sampled, version, WEIGHT_VERSIONS.dtype)
        return replace(completion, columns={**completion.columns, WEIGHT_VERSIONS: versions})

    def _update_timers(self) -> None:
        now = time.monotonic()
        if self._is_resumed.is_set() and self._version is not None:
            self._meter.note_serving(now - self._counted_until)
        if self._running:
            self._busy_seconds += now - self._counted_until
        self._counted_until = now
