"""Limits the number of concurrent calls across all ranks of a job."""

import asyncio
import random
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager

from megarl.distributed.ranks import Job

Slot = Callable[[], AbstractAsyncContextManager[None]]
"""Waits for a free slot under a concurrency limit, and holds it until the block ends."""


class JobLimit:
    """A semaphore backed by a counter in the job's store. On each rank, only the first waiter polls."""

    def __init__(self, job: Job, name: str, limit: int) -> None:
        self._store, self._key, self._limit = job.store, f"limit/{name}", limit
        self._pause = max(0.02, job.size / 2000)  # seconds; longer in a large job, as all poll one store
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
