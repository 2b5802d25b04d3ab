"""A limit on what all ranks do at once."""

import asyncio
import random
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager

from megarl.distributed.ranks import Job

Slot = Callable[[], AbstractAsyncContextManager[None]]
"""Waits for a place under a limit, and holds it for the length of a block."""


class JobLimit:
    """A semaphore over a counter in the job's store. Of a rank's waiters, only the first polls."""

    def __init__(self, job: Job, name: str, limit: int) -> None:
        self._store, self._key, self._limit = job.store, f"limit/{name}", limit
        self._pause = max(0.02, job.size / 2000)  # seconds; the store answers all ranks
        self._turn, self._jitter = asyncio.Lock(), random.Random()

    @asynccontextmanager
    async def slot(self) -> AsyncIterator[None]:
        async with self._turn:
            while self._store.add(self._key, 1) > self._limit:
                self._store.add(self._key, -1)
                await asyncio.sleep(self._pause * self._jitter.uniform(0.5, 1.5))
        try:
            yield
        finally:
            self._store.add(self._key, -1)
