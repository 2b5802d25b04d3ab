"""Calls reward functions in workers, so that none can stall, crash or slow the trainer.

- Plain functions run in a pool, one call a process. Async ones share one process and its event loop.
- When that process is lost, each call in it is repeated alone, so that only the culprit fails.
- A call holds its place under the limits only while it runs, not while it waits to be retried.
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
from megarl.rewards.functions import Function, Functions, Traits
from megarl.rollout.attempt import Attempt, Verdict

logger = logging.getLogger(__name__)

_BACKSTOP_SECONDS = 3600  # for a function that has deadlines of its own


class Grader:
    """Making one checks that the functions load. Its methods run on the process's event loop."""

    def __init__(self, config: RewardConfig, keys: dict[Function, str]) -> None:
        """`keys` has the configuration key that names each function."""
        self._config, self._keys = config, keys
        self._server = ForkServer(partial(import_modules, Functions.__module__))
        cores = (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        self._workers = asyncio.Semaphore(config.workers or min(max(cores, 2), 8))
        self._async_calls = _at_most(config.workers)
        self._own_calls = _at_most(config.max_concurrency)
        self._shared: Worker | None = None
        self._idle: list[Worker] = []
        self._has_seen_blocking = False
        try:
            self.traits: dict[Function, Traits] = self._ask("traits")
            unnamed = self._ask("unnamed_args")
        except BaseException:
            self.close()
            raise
        if unnamed:
            logger.warning(f"no reward function names the reward.args {unnamed}; they go to a **kwargs")

    def check_columns(self, function: Function, attempt: Attempt) -> None:
        """Raises `UserError` if the function asks for a column that such a row lacks."""
        self._ask("check_columns", function, attempt)

    async def grade(self, function: Function, attempts: Sequence[Attempt], job_slot: Slot) -> list[Verdict]:
        """One for each attempt. Raises `Failure` if the last try fails too."""
        return await with_retries(lambda: self._try(function, attempts, job_slot), self._config.retries)

    def close(self) -> None:
        self._server.close()

    def _ask(self, method: str, *arguments: Any) -> Any:
        try:
            return run_to_end(with_retries(lambda: self._call_alone(method, *arguments), retries=0))
        except Failure as failure:
            raise UserError(f"{next(iter(self._keys.values()))} could not be loaded: {failure}") from failure

    async def _try(self, function: Function, attempts: Sequence[Attempt], job_slot: Slot) -> list[Verdict]:
        traits = self.traits[function]
        seconds = self._config.timeout * (len(attempts) if traits.timed_by_episode else 1)
        seconds = max(seconds, _BACKSTOP_SECONDS) if traits.times_itself else seconds
        async with AsyncExitStack() as places:
            await places.enter_async_context(self._async_calls if traits.is_async else self._workers)
            if traits.is_limited:
                await places.enter_async_context(self._own_calls)
                await places.enter_async_context(job_slot())
            if traits.is_async:
                shared = self._shared_worker()
                try:
                    return list(await shared.call("grade_async", function, attempts, seconds=seconds))
                except Failure as failure:
                    if shared.alive:
                        raise
                    self._note_lost(failure)
                await places.enter_async_context(self._workers)
            return list(await self._call_alone("grade", function, attempts, seconds=seconds))

    def _shared_worker(self) -> Worker:
        if not (self._shared and self._shared.alive):
            self._shared = self._take_worker()
            self._shared.side_by_side = True
        return self._shared

    def _note_lost(self, failure: Failure) -> None:
        stop_signals.note_failure()
        if failure.cause is Cause.TIMED_OUT and not self._has_seen_blocking:
            self._has_seen_blocking = True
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
        return self._idle.pop() if self._idle else Worker(self._server, Functions, (self._config, self._keys))


def _at_most(count: int | None) -> AbstractAsyncContextManager[None]:
    return asyncio.Semaphore(count) if count else nullcontext()
