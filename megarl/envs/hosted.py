"""Runs a user's environment so that one that is slow, raises or hangs affects only its own episode."""

import asyncio
import contextlib
import copy
import inspect
import math
import traceback
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from megarl.concurrency import DaemonThreads
from megarl.data.rows import Example
from megarl.envs.adapters import GymnasiumEnv, SkyRLEnv
from megarl.envs.calculator import CalculatorEnv
from megarl.envs.config import EnvConfig
from megarl.envs.doors import DoorsEnv
from megarl.envs.step import Step
from megarl.envs.task import Feedback, GradedReply, Task
from megarl.envs.tools import ToolEnv
from megarl.errors import UserError
from megarl.failures import FailureLog
from megarl.plugins import load_plugin
from megarl.rewards.config import RewardConfig
from megarl.rewards.grader import Grader
from megarl.samples import Dropped, Message, Reply, Unusable

BUILT_IN = {
    "calculator": CalculatorEnv,
    "doors": DoorsEnv,
    "gymnasium": GymnasiumEnv,
    "skyrl": SkyRLEnv,
    "tools": ToolEnv,
}


@contextlib.contextmanager
def open_tasks(
    env: EnvConfig, reward: RewardConfig, max_new_tokens: int, has_prompts: bool
) -> Iterator[Callable[[], Task]]:
    """Gives a function that makes each episode's task: the environment, or else one graded reply."""
    grader = Grader(reward, max_new_tokens) if reward.fn else None
    with contextlib.closing(grader) if grader else contextlib.nullcontext():
        if grader and not env.cls:
            yield lambda: GradedReply(grader)
            return
        environments = Environments(env, grader)
        if getattr(environments.cls, "needs_prompt", False) and not has_prompts:
            raise UserError(f"env.cls={env.cls} takes its prompts from data.train, which is not set")
        yield environments


class Environments:
    """Makes one task an episode. With a grader, the final reply's score is added to the last reward."""

    def __init__(self, config: EnvConfig, grader: Grader | None) -> None:
        self.config, self.grader = config, grader
        self.cls = load_plugin(str(config.cls), "env.cls", BUILT_IN)
        self.reset_failures, self.step_failures = FailureLog("env.cls"), FailureLog("env.cls")
        if not (hasattr(self.cls, "reset") and hasattr(self.cls, "step")):
            raise UserError(f"env.cls: {config.cls} needs the methods reset(row, seed) and step(reply)")
        try:
            inspect.signature(self.cls).bind(**config.args)
        except TypeError as error:
            raise UserError(f"env.args do not fit {config.cls}: {error}") from error
        if getattr(self.cls, "needs_reward", False) and not grader:
            raise UserError(f"env.cls={config.cls} needs reward.fn to grade the final reply")

    def __call__(self) -> "HostedEnv":
        return HostedEnv(self)


class HostedEnv:
    """Plain methods run on a thread of the episode's own, which is abandoned if it hangs."""

    def __init__(self, environments: Environments) -> None:
        self._environments = environments
        self._thread = DaemonThreads(limit=1)
        self._env: Any = None
        self._final_reply = GradedReply(environments.grader) if environments.grader else None
        self._healthy = True
        self.tools: list[Any] = []

    async def reset(self, example: Example, seed: int) -> list[Message]:
        self._seed, cls = seed, self._environments.cls
        row = example.row | ({"messages": example.messages} if example.messages else {})
        async with self._guard(self._environments.reset_failures):
            on_loop = inspect.iscoroutinefunction(cls.reset)
            self._env = await self._call(
                lambda: cls(**copy.deepcopy(self._environments.config.args)), on_loop
            )
            messages = _messages(await self._call(lambda: self._env.reset(copy.deepcopy(row), seed), on_loop))
            self.tools = list(getattr(self._env, "tools", []))
            if not messages:
                raise TypeError("reset must return the opening messages")
        self._environments.reset_failures.worked()
        if self._final_reply:
            await self._final_reply.reset(replace(example, messages=messages), seed)
        return messages

    async def step(self, reply: Reply) -> Feedback:
        async with self._guard(self._environments.step_failures):
            step = await self._call(
                lambda: self._env.step(reply.text), inspect.iscoroutinefunction(self._env.step)
            )
            if not isinstance(step, Step):
                raise TypeError(f"step must return megarl.Step(observation, reward, done), not {step!r}")
            reward = math.nan if step.reward is None else float(step.reward)
            context = None if step.context is None else _messages(step.context)
            feedback = Feedback(reward, bool(step.done), _messages(step.observation), context=context)
            if context == [] and not (feedback.observation or feedback.done):
                raise ValueError("an empty context needs an observation")
        self._environments.step_failures.worked()
        if not abs(reward) < 1e30:
            raise Unusable(Dropped.UNSCORABLE)
        if self._final_reply and feedback.done:
            graded = await self._final_reply.step(reply)
            return replace(graded, reward=reward + graded.reward, observation=feedback.observation)
        return feedback

    async def close(self) -> None:
        if self._healthy and hasattr(self._env, "close"):
            with contextlib.suppress(Unusable):  # the episode itself is sound
                async with self._guard(self._environments.step_failures):
                    await self._call(self._env.close, inspect.iscoroutinefunction(self._env.close))
        self._thread.shutdown()

    @contextlib.asynccontextmanager
    async def _guard(self, failures: FailureLog) -> Any:
        seconds = self._environments.config.timeout
        try:
            async with asyncio.timeout(seconds) as deadline:
                yield
        except UserError:
            raise
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            if (task := asyncio.current_task()) and task.cancelling():  # by us, not by the environment
                raise
            self._healthy = not deadline.expired()
            detail = (
                traceback.format_exc().rstrip()
                if self._healthy
                else f"no answer within {seconds:g} s (env.timeout)"
            )
            failures.failed(self._seed, detail)
            raise Unusable(Dropped.ENV_ERROR if self._healthy else Dropped.TIMEOUT) from error

    async def _call(self, function: Callable[[], Any], on_loop: bool) -> Any:
        result = function() if on_loop else await self._thread.call(function)
        return await result if inspect.isawaitable(result) else result


def _messages(value: Any) -> list[Message]:
    if isinstance(value, str):
        value = [{"role": "user", "content": value}]
    messages = [{"content": ""} | dict(message) for message in value or []]
    if not all(
        isinstance(message.get("role"), str) and isinstance(message["content"], str) for message in messages
    ):
        raise TypeError(f"expected text, or messages with a role and text content, not {value!r}")
    # A tokenizer refuses the lone surrogates that stand for undecodable bytes.
    return [
        message | {"content": message["content"].encode(errors="replace").decode()} for message in messages
    ]
