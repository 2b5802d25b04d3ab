"""Runs groups on all replicas at once, until a step has enough of them.

- A prompt's position in the data order is its group's id, and fixes its seeds.
- A step gets the first accepted groups in data order, whichever finished first. Those beyond them count
  nowhere, and are run again in the next step.
- A group runs whole on one leader. If that leader's replica is lost, the whole group is run again.
- A group is graded while the next ones are played.
- The cursor moves only when a step has all its groups.
- Tokens go to the store and text stays with the leader. The other ranks learn ids, lengths and scores.
- The ranks meet only between waves, and only on the host.
"""

import asyncio
import itertools
import math
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from megarl.concurrency import run_to_end
from megarl.data.order import Prompt, PromptOrder
from megarl.distributed.ranks import Job
from megarl.engines.protocol import EngineLost
from megarl.errors import TooFewGroups
from megarl.rollout.episode import Episode
from megarl.rollout.groups import Acceptance, Group
from megarl.rollout.metrics import drop_counts
from megarl.rollout.runner import EpisodeRunner
from megarl.rollout.scoring import Scorer
from megarl.rollout.store import SampleFiles
from megarl.samples import SampleInfo

Play = Callable[[int], Awaitable[None]]


@dataclass
class Collection:
    # Of all ranks' groups, by id and in data order. A dropped group has none.
    samples: dict[int, tuple[SampleInfo, ...]] = field(default_factory=dict)
    own: list[Group] = field(default_factory=list)  # those that this rank ran

    @property
    def infos(self) -> list[SampleInfo]:
        return [info for group in self.samples.values() for info in group]


class Collector:
    """All ranks of the job call its methods together."""

    def __init__(
        self,
        runner: EpisodeRunner,
        scorer: Scorer,
        prompts: PromptOrder,
        acceptance: Acceptance,
        concurrency: int,
        job: Job,
        recover: Callable[[], None],
    ) -> None:
        self._runner, self._prompts, self._acceptance = runner, prompts, acceptance
        self._scorer, self._job, self._recover = scorer, job, recover
        self._groups_at_once = max(1, concurrency // runner.settings.group_size)
        self._waves = itertools.count()
        self.cursor = 0  # the position of the next prompt

    def collect(self, wanted: int, max_prompts: int, files: SampleFiles) -> Collection:
        """The groups from the cursor up to the `wanted`-th accepted one."""
        collected, accepted = Collection(), 0
        while accepted < wanted:
            tried = len(collected.samples)
            if tried >= max_prompts:
                raise self._too_few(collected, accepted, wanted)
            tries_per_success = (tried + 1) / (accepted + 1)
            count = min(math.ceil((wanted - accepted) * tries_per_success), max_prompts - tried)
            wave = self.run(range(self.cursor + tried, self.cursor + tried + count), files)
            self._scorer.check_outage(self._job)
            for position, infos in wave.samples.items():
                if accepted < wanted:
                    collected.samples[position] = infos
                    accepted += bool(infos)
            collected.own += [group for group in wave.own if group.group_id in collected.samples]
        self.cursor += len(collected.samples)
        return collected

    def run(self, positions: Sequence[int], files: SampleFiles | None) -> Collection:
        """Runs exactly these prompts. Without `files`, as in evaluation, no samples are kept."""
        done = Collection()
        self._prompts.reserve(positions)
        while missing := [position for position in positions if position not in done.samples]:
            groups = self._run_wave(missing)
            done.own += groups
            done.samples |= self._job.merge(self._store(groups, files))
            if len(done.samples) < len(positions):
                self._recover()
        in_order = {position: done.samples[position] for position in positions}
        return Collection(in_order, sorted(done.own, key=lambda group: group.group_id))

    def _run_wave(self, positions: Sequence[int]) -> list[Group]:
        """This rank's share of the groups, or those that it finished before its replica was lost."""
        groups: list[Group] = []
        claim = self._job.new_counter()
        if self._job.rank in self._runner.engine.leaders:
            with suppress(EngineLost):
                run_to_end(self._run_share(positions, claim, groups))
        return groups

    async def _run_share(
        self, positions: Sequence[int], claim: Callable[[], int], groups: list[Group]
    ) -> None:
        grading: set[asyncio.Task[None]] = set()

        async def finish(episodes: Sequence[Episode], graded: Sequence[asyncio.Task[None]]) -> None:
            await asyncio.gather(*graded)
            await self._scorer.finish(episodes)
            groups.append(Group.of(episodes, self._acceptance))

        async def play(position: int) -> None:
            for task in [task for task in grading if task.done()]:
                grading.remove(task)
                task.result()  # a failure ends the wave now
            prompt, attempts = self._prompts[position], range(self._runner.settings.group_size)
            played = await asyncio.gather(*(self._play_episode(prompt, attempt) for attempt in attempts))
            grading.add(asyncio.create_task(finish(*zip(*played, strict=True))))

        if self._runner.engine.lockstep:
            await self._play_fixed_share(positions, play)
        else:
            await self._play_claimed(positions, claim, play)
        await asyncio.gather(*grading)

    async def _play_fixed_share(self, positions: Sequence[int], play: Play) -> None:
        leaders = self._runner.engine.leaders
        share = positions[leaders.index(self._job.rank) :: len(leaders)]
        for start in range(0, len(share), self._groups_at_once):
            await asyncio.gather(*map(play, share[start : start + self._groups_at_once]))

    async def _play_claimed(self, positions: Sequence[int], claim: Callable[[], int], play: Play) -> None:
        """A leader holds at most its fair share at a time, and claims more only as it finishes."""

        async def work() -> None:
            while (claimed := claim()) < len(positions):
                await play(positions[claimed])

        fair_share = math.ceil(len(positions) / len(self._runner.engine.leaders))
        await asyncio.gather(*(work() for _ in range(min(fair_share, self._groups_at_once))))

    async def _play_episode(self, prompt: Prompt, attempt: int) -> tuple[Episode, asyncio.Task[None]]:
        episode = await self._runner.run(prompt, attempt)
        return episode, asyncio.create_task(self._scorer.grade(episode))

    def _store(self, groups: Sequence[Group], files: SampleFiles | None) -> dict[int, tuple[SampleInfo, ...]]:
        groups = sorted(groups, key=lambda group: group.group_id)
        ids, label = [group.group_id for group in groups], f"{next(self._waves)}-{self._job.rank}"
        if files is None or not groups:
            return dict.fromkeys(ids, ())
        return dict(zip(ids, files.write(label, [group.samples() for group in groups]), strict=True))

    def _too_few(self, collected: Collection, accepted: int, wanted: int) -> TooFewGroups:
        counts = drop_counts(collected.own, self._job)
        reasons = ", ".join(f"{count} {reason}" for reason, count in counts.items() if count)
        return TooFewGroups(
            f"only {accepted} of {len(collected.samples)} prompts gave a group to train on, and a step needs "
            f"{wanted} (dropped: {reasons}). Fix the cause, or raise rollout.max_refill"
        )
