"""A user's environment as a task, so that one that is slow, raises or hangs affects only its own episode."""

import itertools
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

from megarl.children.serving import CallFailed
from megarl.data.rows import Example
from megarl.envs.config import EnvConfig
from megarl.envs.hosts import ChildProcesses, Host, OwnProcess
from megarl.envs.instances import Instances
from megarl.envs.task import Feedback, Opening, PlayAgain, Task
from megarl.errors import UserError
from megarl.failures import FailureLog
from megarl.samples import Dropped, Reply, Unusable


class Environments:
    """Makes one task an episode."""

    def __init__(self, config: EnvConfig, has_reward: bool, has_prompts: bool = True) -> None:
        instances = Instances(config)
        if getattr(instances.cls, "needs_reward", False) and not has_reward:
            raise UserError(f"env.cls={config.cls} needs reward.fn to grade the final reply")
        if getattr(instances.cls, "needs_prompt", False) and not has_prompts:
            raise UserError(f"env.cls={config.cls} takes its prompts from data.train, which is not set")
        self._hosts = ChildProcesses(config) if config.processes else OwnProcess(instances, config)
        self._numbers = itertools.count()
        self._failures = {method: FailureLog("env.cls") for method in ("reset", "step")}
        self._failures["close"] = FailureLog("env.cls", "the episode counts all the same")
        self._failures["close"].worked()

    @asynccontextmanager
    async def open(self, alone: bool = False) -> AsyncIterator[Task]:
        async with self._hosts.host(alone) as host:
            task = _HostedEnv(host, next(self._numbers), self._failures)
            try:
                yield task
            finally:
                await task.close()

    def close(self) -> None:
        self._hosts.close()


class _HostedEnv:
    def __init__(self, host: Host, number: int, failures: dict[str, FailureLog]) -> None:
        self._host, self._number, self._failures = host, number, failures
        self._seed, self._has_hung = 0, False

    async def reset(self, example: Example, seed: int) -> Opening:
        self._seed = seed
        row = example.row | ({"messages": example.messages} if example.messages else {})
        opening: Opening = await self._call("reset", row, seed)
        return opening

    async def step(self, reply: Reply) -> Feedback:
        feedback: Feedback = await self._call("step", reply.text)
        if not abs(feedback.reward) < 1e30:
            raise Unusable(Dropped.UNSCORABLE)
        return feedback

    async def close(self) -> None:
        with suppress(CallFailed, Unusable, PlayAgain):
            await (self._host.call("close", self._number) if self._has_hung else self._call("close"))

    async def _call(self, method: str, *arguments: Any) -> Any:
        try:
            result = await self._host.call(method, self._number, *arguments)
        except CallFailed as failure:
            self._has_hung = failure.timed_out
            detail = f"{failure} (env.timeout)" if failure.timed_out else str(failure)
            self._failures[method].failed(self._seed, detail, failure.timed_out)
            raise Unusable(Dropped.TIMEOUT if failure.timed_out else Dropped.ENV_ERROR) from failure
        self._failures[method].worked()
        return result
