"""Instances of a user's environment class, in whichever process holds them: the trainer or a worker."""

import asyncio
import copy
import inspect
import math
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import PIL.Image

from megarl.chat.dialects import Unreadable, read_messages
from megarl.chat.message import ImageSource, Message, image_sources, with_images
from megarl.concurrency import DaemonThreads
from megarl.config.env import EnvConfig
from megarl.envs.calculator import CalculatorEnv
from megarl.envs.doors import DoorsEnv
from megarl.envs.gymnasium import GymnasiumEnv
from megarl.envs.reasoning_gym import ReasoningGymEnv
from megarl.envs.skyrl import SkyRLEnv
from megarl.envs.step import Step
from megarl.envs.tools import ToolEnv, as_content
from megarl.errors import UserError
from megarl.outcomes import Cause, Failure
from megarl.plugins import check_signature, load_plugin
from megarl.processes.serving import as_failure
from megarl.rollout.attempt import as_number, finite_numbers
from megarl.rollout.task import Feedback, FirstMessages
from megarl.vision.files import read_bytes

T = TypeVar("T")
_misused = partial(Failure, Cause.MISUSED)

BUILT_IN = {
    "calculator": CalculatorEnv,
    "doors": DoorsEnv,
    "gymnasium": GymnasiumEnv,
    "reasoning_gym": ReasoningGymEnv,
    "skyrl": SkyRLEnv,
    "tools": ToolEnv,
}


class EnvInstances:
    """The open instances of `env.cls`, by number. Their errors become a `Failure` with the traceback."""

    def __init__(self, config: EnvConfig) -> None:
        self.cls, self._args = load_plugin(str(config.cls), "env.cls", BUILT_IN), config.args
        if not (hasattr(self.cls, "reset") and hasattr(self.cls, "step")):
            raise UserError(f"env.cls: {config.cls} needs the methods reset(row, seed) and step(reply)")
        check_signature(self.cls, f"env.args do not fit {config.cls}", **config.args)
        self._open: dict[int, _Instance] = {}

    async def reset(self, number: int, row: dict[str, Any], seed: int) -> FirstMessages:
        instance = self._open[number] = _Instance()
        return await instance.run(lambda: instance.reset(self.cls, *copy.deepcopy((self._args, row)), seed))

    async def step(self, number: int, reply: str) -> Feedback:
        instance = self._open[number]
        return await instance.run(lambda: instance.step(reply))

    async def close(self, number: int) -> None:
        if instance := self._open.pop(number, None):
            try:
                await instance.run(instance.close)
            finally:
                instance.abandon()


class _Instance:
    """One environment. Its async methods run in one task and its sync ones on one thread, until a timeout."""

    def __init__(self) -> None:
        self._env: Any = None
        self._thread, self._abandoned = DaemonThreads(limit=1), False
        self._calls: asyncio.Queue[tuple[Callable[[], Awaitable[Any]], asyncio.Future[Any]]] = asyncio.Queue()
        self._task = asyncio.create_task(self._serve())

    async def run(self, call: Callable[[], Awaitable[T]]) -> T:
        if self._abandoned:
            raise Failure(Cause.TIMED_OUT, "it has hung")
        answer: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._calls.put_nowait((call, answer))
        try:
            return await answer
        except asyncio.CancelledError:
            self.abandon()
            raise

    def abandon(self) -> None:
        self._abandoned = True
        self._task.cancel()
        self._thread.shutdown()

    async def reset(self, cls: Any, args: Mapping[str, Any], row: dict[str, Any], seed: int) -> FirstMessages:
        self._env = await self._call(lambda: cls(**args), like=cls.reset)
        messages = await self._messages(await self._call(lambda: self._env.reset(row, seed), like=cls.reset))
        if not messages:
            raise _misused("reset must return the opening messages")
        return FirstMessages(messages, list(getattr(self._env, "tools", [])))

    async def step(self, reply: str) -> Feedback:
        step = await self._call(lambda: self._env.step(reply), like=self._env.step)
        if not isinstance(step, Step):
            raise _misused(f"step must return megarl.Step(observation, reward, done), not {step!r}")
        if wrong := [name for name, value in (step.metrics or {}).items() if as_number(value) is None]:
            raise _misused(f"a Step's metrics must be numbers, and {wrong[0]} is not")
        if step.reward is not None and as_number(step.reward) is None:
            raise _misused(f"a Step's reward must be a number or None, not {step.reward!r:.100}")
        reward = math.nan if step.reward is None else float(step.reward)
        context = None if step.context is None else await self._messages(step.context)
        metrics, observation = finite_numbers(step.metrics or {}), await self._messages(step.observation)
        if context == [] and not (observation or step.done):
            raise _misused("an empty context needs an observation")
        return Feedback(reward, bool(step.done), observation, metrics, context)

    async def close(self) -> None:
        if hasattr(self._env, "close"):
            await self._call(self._env.close, like=self._env.close)

    async def _messages(self, value: Any) -> list[Message]:
        """Reads the images' bytes at once, because the next step may overwrite their files."""
        messages = _read_messages(value)
        if not image_sources(messages):
            return messages
        try:
            return await self._thread.call(
                partial(with_images, messages, lambda image: ImageSource(read_bytes(image, Path())))
            )
        except Unreadable as error:
            raise Failure(Cause.RAISED, str(error)) from error

    async def _serve(self) -> None:
        while not self._abandoned:
            call, answer = await self._calls.get()
            try:
                settle = partial(answer.set_result, await call())
            except (Exception, SystemExit, asyncio.CancelledError) as error:
                settle = partial(answer.set_exception, as_failure(error))
            if not answer.done():
                settle()

    async def _call(self, function: Callable[[], Any], like: Any) -> Any:
        """Calls `function` on the event loop if `like` is async, and otherwise on the instance's thread."""
        result = function() if inspect.iscoroutinefunction(like) else await self._thread.call(function)
        return await result if inspect.isawaitable(result) else result


def _read_messages(value: Any) -> list[Message]:
    if isinstance(value, str):
        return [Message.of("user", value)]
    if isinstance(value, PIL.Image.Image | bytes):
        value = [value]
    if isinstance(value, list | tuple) and any(isinstance(item, PIL.Image.Image | bytes) for item in value):
        value = [{"role": "user", "content": as_content(value)}]
    try:
        return read_messages([{"content": ""} | dict(message) for message in value or []], any_role=True)
    except (ValueError, TypeError) as error:
        raise _misused(f"expected text, an image, or messages with a role and content: {error}") from error
