"""Plays and grades the groups of one replica, as asyncio tasks that keep running between calls.

- An episode is graded as soon as it ends, while others are still being played.
- A finished group, with its text, is kept until `progress` returns it.
- A task's exception is raised by the next `progress` or `wait_for_progress`.
"""

import asyncio
from collections.abc import Callable, Coroutine, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from megarl.data.order import Prompt, PromptOrder
from megarl.engines.protocol import Generator
from megarl.generation.gap_sample import GapPrompt
from megarl.generation.pausable import RequestRejected
from megarl.rollout.episode import Episode
from megarl.rollout.groups import Acceptance, Group
from megarl.rollout.runner import EpisodeSettings, Runner, Scorer

_POLL_SECONDS = 0.5


@dataclass(frozen=True)
class DataSplit:
    """The prompts of training or of evaluation, and how their episodes are played and scored."""

    prompts: PromptOrder
    groups: int  # in one rollout
    settings: EpisodeSettings
    make_runner: Callable[[Generator, EpisodeSettings], Runner]
    scorer: Scorer
    picture_prompt: Callable[[], GapPrompt] | None = None  # for the start-up check of a run with images
    pass_at: Sequence[int] | None = None  # in an evaluation, the values of k that the user has asked for


DataSplits = Mapping[str, DataSplit]  # "train", and an `evaluation_split` for each evaluation


def evaluation_split(suite: str | None) -> str:
    """The name of a suite's split and trajectory files, or of those of `data.eval`."""
    return f"eval-{suite}" if suite else "eval"


class GroupRunner:
    """Plays one replica's groups as asyncio tasks. Its methods are called on the event loop."""

    def __init__(self, runner: Runner, scorer: Scorer, acceptance: Acceptance, concurrency: int) -> None:
        self._runner, self._scorer, self._acceptance = runner, scorer, acceptance
        self._groups_at_once = max(1, concurrency // runner.settings.group_size)
        self._tasks: set[asyncio.Task[None]] = set()
        self._failure: BaseException | None = None
        self._has_progress, self._is_discarding = asyncio.Event(), False
        self._ended = 0  # episodes, since the last `progress`
        self._finished: list[Group] = []  # since the last `progress`

    @property
    def is_busy(self) -> bool:
        return bool(self._tasks)

    def start(self, prompts: Sequence[Prompt]) -> None:
        # Every episode's task is created now, so that a lockstep engine finds them all open.
        attempts = range(self._runner.settings.group_size)
        for prompt in prompts:
            episodes = [self._spawn(self._play(prompt, attempt)) for attempt in attempts]
            self._spawn(self._finish(episodes))

    async def run_in_lockstep(self, prompts: Sequence[Prompt], should_abort: Callable[[], bool]) -> None:
        """Plays all `prompts` in batches that do not depend on timing. Returns early if `should_abort`."""
        for first in range(0, len(prompts), self._groups_at_once):
            batch = prompts[first : first + self._groups_at_once]
            self.start(batch)
            while self._ended < (first + len(batch)) * self._runner.settings.group_size:
                if should_abort():
                    return
                await self.wait_for_progress(_POLL_SECONDS)
        while self._tasks and not should_abort():
            await self.wait_for_progress(_POLL_SECONDS)

    async def wait_for_progress(self, seconds: float | None) -> None:
        """Waits until an episode ends, a group finishes or `wake` is called, counting from the last wait."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._has_progress.wait(), seconds)
        self._has_progress.clear()
        if self._failure:
            raise self._failure

    async def discard(self) -> None:
        """Waits for all episodes to end, and grades no more. The engine must be rejecting their requests."""
        self._is_discarding = True
        while self._tasks:
            await self.wait_for_progress(None)
        self._is_discarding = False
        self.progress()

    def wake(self) -> None:
        self._has_progress.set()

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
        task.add_done_callback(self._on_task_done)
        return task

    def _on_task_done(self, task: asyncio.Task[Any]) -> None:
        self._tasks.remove(task)
        failure = asyncio.CancelledError() if task.cancelled() else task.exception()
        self._failure = self._failure or failure
        self.wake()
