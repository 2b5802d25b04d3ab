"""Retries work whose failure is not the policy's fault, with exponential backoff."""

import asyncio
import random
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import TypeVar

from megarl.outcomes import Cause, Failure, Owner
from megarl.processes import stop_signals

T = TypeVar("T")

_FIRST_PAUSE, _MAX_PAUSE = 0.5, 30.0  # seconds
_JITTER = random.Random()


def backoff_seconds(tries: int) -> float:
    return float(min(_FIRST_PAUSE * 2 ** min(tries, 10), _MAX_PAUSE) * _JITTER.uniform(0.5, 1.5))


class Tries:
    """Counts the attempts at one call or one episode, and decides whether to retry."""

    def __init__(self, retries: int) -> None:
        self._retries, self._retried = retries, 0
        self.repeats: Counter[Cause] = Counter()

    async def final_owner(self, failure: Failure, acts_for_policy: bool = False) -> Owner | None:
        """Returns who is to blame if the failure is final. None, after any backoff, means retry."""
        if failure.cause is not Cause.PROMPT_TOO_LONG:
            stop_signals.note_failure()
        owner = failure.owner(acts_for_policy, self.repeats[failure.cause])
        if owner is Owner.STOP:
            self.repeats[failure.cause] += 1
            return None
        if owner is Owner.SERVICE and failure.may_pass and self._retried < self._retries:
            await asyncio.sleep(backoff_seconds(self._retried))
            self._retried += 1
            return None
        return owner


async def with_retries(call: Callable[[], Awaitable[T]], retries: int) -> T:
    """Calls a service, with retries. Raises the `Failure` of the last attempt."""
    tries = Tries(retries)
    while True:
        try:
            return await call()
        except Failure as failure:
            if await tries.final_owner(failure):
                raise
