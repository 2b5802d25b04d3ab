"""Plays and grades the groups of one replica, as tasks that outlive any one call.

- An episode is graded as soon as it ends, while others are played.
- A finished group stays here, with its text, until a step takes it.
- A task's failure is raised by the next `progress`.
"""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from typing import Any

from megarl.data.order import Prompt
from megarl.generation.pausable import RequestRejected
from megarl.rollout.episode import Episode
from megarl.rollout.groups import Acceptance, Group
from megarl.rollout.runner import Runner, Scorer

_LOOK_SECONDS = 0.5


class GroupRunner:
    """Plays one replica's groups as asyncio tasks. Its methods are called on the event loop."""

    def __init__(self, runner: Runner, scorer: Scorer, acceptance: Acceptance, concurrency: int) -> None:
        self._runner, self._scorer, self._acceptance = runner, scorer, acceptance
        self._groups_at_once = max(1, concurrency // runner.settings.group_size)
        self._tasks: set[asyncio.Task[None]] = set()
        self._failure: BaseException | None = None
        self._has_news, self._is_discarding = asyncio.Event(), False
        self._ended = 0  # episodes, since the last `progress`
        self._finished: list[Group] = []  # likewise

    @property
    def is_busy(self) -> bool:
        return bool(self._tasks)

    def start(self, prompts: Sequence[Prompt]) -> None:
        for prompt in prompts:
            self._start_group(prompt)

    async def run_in_lockstep(self, prompts: Sequence[Prompt], gives_up: Callable[[], bool]) -> None:
        """In batches that do not depend on timing, and to the end, unless the caller `gives_up`."""
        for first in range(0, len(prompts), self._groups_at_once):
            batch = prompts[first : first + self._groups_at_once]
            self.start(batch)
            while self._ended < (first + len(batch)) * self._runner.settings.group_size:
                if gives_up():
                    return
                await self.wait_for_news(_LOOK_SECONDS)
        while self._tasks and not gives_up():
            await self.wait_for_news(_LOOK_SECONDS)

    async def wait_for_news(self, seconds: float | None) -> None:
        """Until an episode has ended, a group has finished or `wake` is called, since the last wait."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._has_news.wait(), seconds)
        self._has_news.clear()
        if self._failure:
            raise self._failure

    async def wait_until_idle(self) -> None:
        while self._tasks:
            await self.wait_for_news(None)

    async def discard(self) -> None:
        """Waits for the episodes, whose requests the engine rejects. No more of them are graded."""
        self._is_discarding = True
        await self.wait_until_idle()
        self._is_discarding = False
        self.progress()

    def wake(self) -> None:
        self._has_news.set()

    def progress(self) -> tuple[int, list[Group]]:
        """The number of episodes that have ended and the groups that have finished, since the last call."""
        if self._failure:
            raise self._failure
        ended, finished = self._ended, self._finished
        self._ended, self._finished = 0, []
        return ended, finished

    async def cancel(self, seconds: float) -> None:
        if tasks := set(self._tasks):
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks, timeout=seconds)

    def _start_group(self, prompt: Prompt) -> None:
        # Each episode's task is made now, so that a lockstep engine finds them all open.
        attempts = range(self._runner.settings.group_size)
        episodes = [self._spawn(self._play(prompt, attempt)) for attempt in attempts]
        self._spawn(self._finish(episodes))

    async def _play(self, prompt: Prompt, attempt: int) -> Episode | None:
        try:
            episode = await self._runner.run(prompt, attempt)
        except RequestRejected:
            return None
        if self._is_discarding:
            return None
        self._ended += 1
        self.wake()
        await self._scorer.grade(episode)
        return episode

    async def _finish(self, played: Sequence[asyncio.Task[Episode | None]]) -> None:
        episodes = [episode for episode in await asyncio.gather(*played) if episode]
        if len(episodes) == len(played) and not self._is_discarding:
            await self._scorer.finish(episodes)
            self._finished.append(Group.of(episodes, self._acceptance))

    def _spawn(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._forget)
        return task

    def _forget(self, task: asyncio.Task[Any]) -> None:
        self._tasks.remove(task)
        failure = asyncio.CancelledError() if task.cancelled() else task.exception()
        self._failure = self._failure or failure
        self.wake()
