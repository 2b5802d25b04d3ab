"""A user's environment as a task, so that one that is slow, raises or hangs affects only its own episode."""

import itertools
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from megarl.config.env import EnvConfig
from megarl.data.rows import Example
from megarl.envs.hosts import Host, OwnProcess, Workers
from megarl.envs.instances import Instances
from megarl.errors import UserError
from megarl.outcomes import Cause, Failure
from megarl.rollout.task import Feedback, FirstMessages, Task
from megarl.samples import Reply

logger = logging.getLogger(__name__)


class Environments:
    """Makes one task an episode."""

    def __init__(self, config: EnvConfig, has_reward: bool, has_prompts: bool = True) -> None:
        instances = Instances(config)
        if getattr(instances.cls, "needs_reward", False) and not has_reward:
            raise UserError(f"env.cls={config.cls} needs reward.fn to grade the final reply")
        if getattr(instances.cls, "needs_prompt", False) and not has_prompts:
            raise UserError(f"env.cls={config.cls} takes its prompts from data.train, which is not set")
        self._hosts = Workers(config) if config.processes else OwnProcess(instances, config)
        self._numbers = itertools.count()
        self._has_failed_to_close = False

    @asynccontextmanager
    async def open(self, alone: bool = False) -> AsyncIterator[Task]:
        async with self._hosts.host(alone) as host:
            task = _HostedEnv(host, next(self._numbers))
            try:
                yield task
            finally:
                await self._close(task)

    def close(self) -> None:
        self._hosts.close()

    async def _close(self, task: "_HostedEnv") -> None:
        try:
            await task.call("close")
        except Failure as failure:
            if failure.cause is Cause.RAISED and not self._has_failed_to_close:
                self._has_failed_to_close = True
                logger.warning(f"env.cls failed to close, after its episode was scored: {failure}")


class _HostedEnv:
    def __init__(self, host: Host, number: int) -> None:
        self._host, self._number = host, number

    async def reset(self, example: Example, seed: int) -> FirstMessages:
        opening: FirstMessages = await self.call("reset", example.row_with_messages, seed)
        return opening

    async def step(self, reply: Reply) -> Feedback:
        feedback: Feedback = await self.call("step", reply.text)
        if not abs(feedback.reward) < 1e30:
            raise Failure(Cause.UNSCORABLE)
        return feedback

    async def call(self, method: str, *arguments: Any) -> Any:
        try:
            return await self._host.call(method, self._number, *arguments)
        except Failure as failure:
            if failure.cause is Cause.TIMED_OUT and "within" in failure.detail:
                raise Failure(failure.cause, f"{failure} (env.timeout)") from failure
            raise
