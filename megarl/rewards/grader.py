"""Runs reward functions in worker processes, so that they cannot stall, crash or slow the trainer.

- Plain functions run in a pool, one call a process. Async functions share one process and its event loop.
- If the shared process is lost, each of its calls is repeated alone, so that only the culprit fails.
- A call counts towards the concurrency limits only while it runs, not while it waits for a retry.
"""

import asyncio
import logging
import os
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, nullcontext
from functools import partial
from typing import Any

from megarl.concurrency import run_to_end
from megarl.config.reward import RewardConfig
from megarl.distributed.limit import Slot
from megarl.errors import UserError
from megarl.outcomes import Cause, Failure
from megarl.processes import stop_signals
from megarl.processes.fork_server import ForkServer, import_modules
from megarl.processes.retries import with_retries
from megarl.processes.worker import Worker
from megarl.rewards.functions import Function, Functions
from megarl.rewards.signatures import Traits
from megarl.rollout.attempt import Attempt, Verdict

logger = logging.getLogger(__name__)

_BACKSTOP_SECONDS = 3600  # the timeout of a function that enforces its own deadlines


class Grader:
    """A pool of grader processes, used from the event loop. The constructor checks that the rewards load."""

    def __init__(self, config: RewardConfig, keys: dict[Function, str]) -> None:
        """`keys` maps each function to the configuration key that names it."""
        self._config, self._keys = config, keys
        self._server = ForkServer(partial(import_modules, Functions.__module__))
        cores = (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        self._pool_limit = asyncio.Semaphore(config.workers or min(max(cores, 2), 8))
        self._async_limit = _at_most(config.workers)
        self._rank_limit = _at_most(config.max_concurrency)
        self._shared: Worker | None = None
        self._idle: list[Worker] = []
        self._warned_of_blocking = False
        try:
            traits, unnamed = self._call_and_wait("describe")
        except BaseException:
            self.close()
            raise
        self.traits: dict[Function, Traits] = traits
        if unnamed:
            logger.warning(f"no reward function names the reward.args {unnamed}; they go to a **kwargs")

    def check_columns(self, function: Function, attempt: Attempt) -> None:
        """Raises `UserError` if the function asks for a column that the attempt's row lacks."""
        self._call_and_wait("check_columns", function, attempt)

    async def grade(self, function: Function, attempts: Sequence[Attempt], job_slot: Slot) -> list[Verdict]:
        """Returns a verdict for each attempt. Raises `Failure` once the retries are used up."""
        return await with_retries(lambda: self._try_once(function, attempts, job_slot), self._config.retries)

    def close(self) -> None:
        self._server.close()

    def _call_and_wait(self, method: str, *arguments: Any) -> Any:
        try:
            return run_to_end(with_retries(lambda: self._call_alone(method, *arguments), retries=0))
        except Failure as failure:
            raise UserError(f"{next(iter(self._keys.values()))} could not be loaded: {failure}") from failure

    async def _try_once(self, function: Function, attempts: Sequence[Attempt], slot: Slot) -> list[Verdict]:
        traits = self.traits[function]
        seconds = self._config.timeout * (len(attempts) if traits.timed_by_episode else 1)
        seconds = max(seconds, _BACKSTOP_SECONDS) if traits.times_itself else seconds
        async with AsyncExitStack() as limits:
            await limits.enter_async_context(self._async_limit if traits.is_async else self._pool_limit)
            if traits.is_limited:
                await limits.enter_async_context(self._rank_limit)
                await limits.enter_async_context(slot())
            if traits.is_async:
                shared = self._shared_worker()
                try:
                    return list(await shared.call("grade_async", function, attempts, seconds=seconds))
                except Failure as failure:
                    if shared.alive:
                        raise
                    self._note_lost(failure)
                await limits.enter_async_context(self._pool_limit)
            return list(await self._call_alone("grade", function, attempts, seconds=seconds))

    def _shared_worker(self) -> Worker:
        if not (self._shared and self._shared.alive):
            self._shared = self._take_worker()
        return self._shared

    def _note_lost(self, failure: Failure) -> None:
        stop_signals.note_failure()
        if failure.cause is Cause.TIMED_OUT and not self._warned_of_blocking:
            self._warned_of_blocking = True
            logger.warning(
                "an async reward has blocked its event loop, so the calls that it held up are made again. "
                "A function with a blocking client should be a plain one"
            )

    async def _call_alone(self, method: str, *arguments: Any, **deadline: float) -> Any:
        worker = self._take_worker()
        try:
            return await worker.call(method, *arguments, **deadline)
        finally:
            self._idle.append(worker)

    def _take_worker(self) -> Worker:
        self._idle = [worker for worker in self._idle if worker.alive]
        return self._idle.pop() if self._idle else Worker(self._server, Functions, self._config, self._keys)


def _at_most(count: int | None) -> AbstractAsyncContextManager[None]:
    return asyncio.Semaphore(count) if count else nullcontext()
