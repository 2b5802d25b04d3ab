"""Repeats work that has failed through no fault of the policy's."""

import asyncio
import random
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import TypeVar

from megarl.outcomes import Cause, Failure, Owner
from megarl.processes import stop_signals

T = TypeVar("T")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 30.0  # seconds
_JITTER = random.Random()


def backoff_seconds(tries: int) -> float:
    return float(min(_FIRST_PAUSE * 2 ** min(tries, 10), _LONGEST_PAUSE) * _JITTER.uniform(0.5, 1.5))


class Tries:
    """Counts the tries of one call or one episode, and decides on the next."""

    def __init__(self, retries: int) -> None:
        self._retries, self._retried = retries, 0
        self.replays: Counter[Cause] = Counter()

    async def final_owner(self, failure: Failure, acts_for_policy: bool = False) -> Owner | None:
        """None if the work is to be tried again, in which case the pause before that has passed."""
        if failure.cause is not Cause.PROMPT_TOO_LONG:
            stop_signals.note_failure()
        owner = failure.owner(acts_for_policy, self.replays[failure.cause])
        if owner is Owner.STOP:
            self.replays[failure.cause] += 1
            return None
        if owner is Owner.SERVICE and failure.may_pass and self._retried < self._retries:
            await asyncio.sleep(backoff_seconds(self._retried))
            self._retried += 1
            return None
        return owner


async def with_retries(call: Callable[[], Awaitable[T]], retries: int) -> T:
    """For a call to a service. It raises the `Failure` of the last try."""
    tries = Tries(retries)
    while True:
        try:
            return await call()
        except Failure as failure:
            if await tries.final_owner(failure):
                raise
