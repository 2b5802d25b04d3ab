"""Runs a user's environment as a `Task`, in the trainer's process or in `env.processes` workers.

- An environment that is slow, raises or hangs affects only its own episode.
- A worker whose call has timed out takes no new episode, as a thread may still spin in it. It is killed once
  its episodes have ended.
- When a worker dies, its episodes are rerun. Those that were in a call get a process each, so that only the
  episode that caused the crash fails.
"""

import asyncio
import itertools
import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

from megarl.chat.dialects import Unreadable
from megarl.chat.message import Message, image_sources
from megarl.config.env import EnvConfig
from megarl.data.rows import Example
from megarl.envs.instances import EnvInstances
from megarl.envs.stalls import StallGuard
from megarl.errors import UserError
from megarl.outcomes import Cause, Failure
from megarl.processes import stop_signals
from megarl.processes.fork_server import ForkServer, import_modules
from megarl.processes.worker import Worker
from megarl.rollout.task import Feedback, FirstMessages, Task
from megarl.samples import Reply
from megarl.vision.loading import ImageStore

logger = logging.getLogger(__name__)


class InProcessHost:
    """Runs environments in the trainer's process, for `env.processes=0`."""

    def __init__(self, instances: EnvInstances, config: EnvConfig) -> None:
        self._instances, self._seconds, self._guard = instances, config.timeout, StallGuard(config.timeout)

    def host(self, alone: bool) -> nullcontext[Self]:
        return nullcontext(self)

    async def call(self, method: str, *arguments: Any) -> Any:
        """Calls a method of `EnvInstances`, within `env.timeout`. Raises `Failure`."""
        try:
            with self._guard.watching():
                async with asyncio.timeout(self._seconds):
                    return await getattr(self._instances, method)(*arguments)
        except TimeoutError:
            problem = f"it gave no answer within {self._seconds:g} s (env.timeout)"
            raise Failure(Cause.TIMED_OUT, problem) from None
        finally:
            if stop_signals.was_signalled():  # the signal has also hit the environment's subprocesses
                stop_signals.note_failure()

    def close(self) -> None:
        self._guard.close()


@dataclass(eq=False)
class _WorkerHost:
    worker: Worker
    seconds: float
    alone: bool
    episodes: int = 0
    retired: bool = False

    async def call(self, method: str, *arguments: Any) -> Any:
        was_alive = self.worker.alive
        try:
            return await self.worker.call(method, *arguments, seconds=self.seconds)
        except Failure as failure:
            self.retired |= failure.cause is Cause.TIMED_OUT
            if was_alive and not (self.worker.alive or self.alone):
                raise Failure(Cause.KILLED, failure.detail) from failure  # by this call or another episode's
            if failure.cause is Cause.TIMED_OUT and f"within {self.seconds:g} s" in failure.detail:
                raise Failure(failure.cause, f"{failure} (env.timeout)") from failure
            raise


class WorkerPool:
    """Spreads episodes over `env.processes` workers, which start on demand."""

    def __init__(self, config: EnvConfig) -> None:
        self._config = config
        self._server = ForkServer(partial(import_modules, EnvInstances.__module__))
        self._hosts: list[_WorkerHost] = []

    @asynccontextmanager
    async def host(self, alone: bool) -> AsyncIterator[_WorkerHost]:
        host = self._start(alone) if alone else self._least_busy()
        host.episodes += 1
        try:
            yield host
        finally:
            host.episodes -= 1
            if not host.episodes and (host.alone or host.retired or not host.worker.alive):
                host.worker.kill()
                self._hosts.remove(host)

    def close(self) -> None:
        self._server.close()

    def _least_busy(self) -> _WorkerHost:
        usable = [host for host in self._hosts if host.worker.alive and not (host.alone or host.retired)]
        if len(usable) < self._config.processes and all(host.episodes for host in usable):
            return self._start(alone=False)
        return min(usable, key=lambda host: host.episodes)

    def _start(self, alone: bool) -> _WorkerHost:
        worker = Worker(self._server, EnvInstances, self._config)
        self._hosts.append(_WorkerHost(worker, self._config.timeout, alone))
        return self._hosts[-1]


class Environments:
    """The `Tasks` of `env.cls`: one instance of the environment for each episode."""

    def __init__(
        self, config: EnvConfig, has_reward: bool, has_prompts: bool = True, images: ImageStore | None = None
    ) -> None:
        self._images = images or ImageStore()
        instances = EnvInstances(config)
        if getattr(instances.cls, "needs_reward", False) and not has_reward:
            raise UserError(f"env.cls={config.cls} needs reward.fn to grade the final reply")
        if getattr(instances.cls, "needs_prompt", False) and not has_prompts:
            raise UserError(f"env.cls={config.cls} takes its prompts from data.train, which is not set")
        self._hosts = WorkerPool(config) if config.processes else InProcessHost(instances, config)
        self._numbers = itertools.count()
        self._has_failed_to_close = False

    @asynccontextmanager
    async def open(self, alone: bool = False) -> AsyncIterator[Task]:
        async with self._hosts.host(alone) as host:
            task = _HostedEnv(host, next(self._numbers), self._images)
            try:
                yield task
            finally:
                await self._close(task)

    def close(self) -> None:
        self._hosts.close()

    async def _close(self, task: "_HostedEnv") -> None:
        try:
            await task.host.call("close", task.number)
        except Failure as failure:
            if failure.cause is Cause.RAISED and not self._has_failed_to_close:
                self._has_failed_to_close = True
                logger.warning(f"env.cls failed to close, after its episode was scored: {failure}")


@dataclass(frozen=True)
class _HostedEnv:
    host: InProcessHost | _WorkerHost
    number: int
    images: ImageStore

    async def reset(self, example: Example, seed: int) -> FirstMessages:
        first: FirstMessages = await self.host.call("reset", self.number, example.row_with_messages, seed)
        if any(message.images for message in example.messages) and not image_sources(first.messages):
            problem = f"the prompt of {example.id} has an image, but reset returned none"
            raise UserError(f'{problem}; start from row["messages"], which has it')
        return replace(first, messages=await self._with_images(first.messages))

    async def step(self, reply: Reply) -> Feedback:
        feedback: Feedback = await self.host.call("step", self.number, reply.text)
        if not abs(feedback.reward) < 1e30:
            raise Failure(Cause.UNSCORABLE)
        observation = await self._with_images(feedback.observation)
        context = feedback.context and await self._with_images(feedback.context)
        return replace(feedback, observation=observation, context=context)

    async def _with_images(self, messages: Sequence[Message]) -> list[Message]:
        if not image_sources(messages):
            return list(messages)
        try:
            return await asyncio.to_thread(self.images.for_episode, messages)
        except Unreadable as error:  # a model that takes no images would fail in every episode
            cause = Cause.RAISED if self.images.layout else Cause.MISUSED
            raise Failure(cause, f"in what it returned, {error}") from error
