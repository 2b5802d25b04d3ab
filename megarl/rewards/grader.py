"""Calls reward functions in child processes, so that none can stall, crash or slow the trainer.

- Plain functions run in a pool, one call a process. Async ones share one process and its event loop.
- When that process is lost, each call in it is repeated alone, so that only the culprit fails.
- A call holds its place under the limits only while it runs, not while it waits to be retried.
"""

import asyncio
import logging
import os
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, nullcontext

from megarl.children.child import Child, ChildLost
from megarl.children.serving import CallFailed
from megarl.concurrency import run_to_end
from megarl.errors import UserError
from megarl.failures import FailureLog
from megarl.rewards.attempt import Attempt, Verdict
from megarl.rewards.config import RewardConfig
from megarl.rewards.functions import Function, Functions, Traits
from megarl.rewards.remote import with_retries

logger = logging.getLogger(__name__)


class Grader:
    """Making one checks that the functions load. Its methods run on the process's event loop."""

    def __init__(self, config: RewardConfig, keys: dict[Function, str]) -> None:
        """`keys` has the configuration key that names each function."""
        self._config, self._keys = config, keys
        self._children: list[Child] = []
        cores = (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        self._workers = asyncio.Semaphore(config.workers or min(max(cores, 2), 8))
        self._async_calls = _at_most(config.workers)
        self._own_calls = _at_most(config.max_concurrency)
        # A run of several ranks puts its limit here.
        self.job_slot: Callable[[], AbstractAsyncContextManager[None]] = nullcontext
        self._blocking = FailureLog("an async reward", "is called again alone")
        first = self._start()
        try:
            self.traits: dict[Function, Traits] = run_to_end(first.call("traits"))
            if unnamed := run_to_end(first.call("unnamed_args")):
                logger.warning(f"no reward function names the reward.args {unnamed}; they go to a **kwargs")
        except BaseException as error:
            self.close()
            if isinstance(error, CallFailed):
                raise UserError(f"{next(iter(keys.values()))} could not be loaded: {error}") from error
            raise
        first.side_by_side = any(traits.is_async for traits in self.traits.values())
        self._shared = first if first.side_by_side else None
        self._idle = [] if first.side_by_side else [first]

    async def grade(self, function: Function, attempts: Sequence[Attempt]) -> list[Verdict]:
        """One for each attempt. Raises `CallFailed` if the last try fails too."""
        return await with_retries(lambda: self._try(function, attempts), self._config.retries)

    def close(self) -> None:
        for child in self._children:
            child.kill()

    async def _try(self, function: Function, attempts: Sequence[Attempt]) -> list[Verdict]:
        traits = self.traits[function]
        seconds = self._config.timeout * (len(attempts) if traits.timed_by_episode else 1)
        async with AsyncExitStack() as places:
            await places.enter_async_context(self._async_calls if traits.is_async else self._workers)
            if traits.is_limited:
                await places.enter_async_context(self._own_calls)
                await places.enter_async_context(self.job_slot())
            if traits.is_async:
                if not (self._shared and self._shared.alive):
                    self._shared = self._start(side_by_side=True)
                try:
                    return list(await self._shared.call("grade_async", function, attempts, seconds=seconds))
                except ChildLost as lost:
                    if lost.timed_out:
                        self._blocking.show(
                            f"{lost}, and held up the others; it must not block its event loop"
                        )
                    await places.enter_async_context(self._workers)
            return await self._call_alone(function, attempts, seconds)

    async def _call_alone(
        self, function: Function, attempts: Sequence[Attempt], seconds: float
    ) -> list[Verdict]:
        self._idle = [child for child in self._idle if child.alive]
        child = self._idle.pop() if self._idle else self._start()
        try:
            return list(await child.call("grade", function, attempts, seconds=seconds))
        finally:
            self._idle.append(child)

    def _start(self, side_by_side: bool = False) -> Child:
        self._children = [child for child in self._children if child.alive]
        self._children.append(Child(Functions, (self._config, self._keys), side_by_side))
        return self._children[-1]


def _at_most(count: int | None) -> AbstractAsyncContextManager[None]:
    return asyncio.Semaphore(count) if count else nullcontext()
