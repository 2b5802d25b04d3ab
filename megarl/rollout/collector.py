"""Plays groups on all replicas at once, until a step has enough of them."""

import asyncio
import itertools
import math
from collections.abc import Callable, Sequence
from contextlib import suppress

from megarl.data.order import PromptOrder
from megarl.distributed import Mesh
from megarl.engines.protocol import EngineLost
from megarl.errors import UserError
from megarl.rollout.episode import Episode, Player
from megarl.rollout.groups import Acceptance, EpisodeReport, GroupReport, drop_counts, drop_unevenly_graded
from megarl.rollout.loop import run_to_end
from megarl.rollout.store import Shelf
from megarl.samples import Dropped, Message, Trajectory

Group = list[Episode]


class Collector:
    """All ranks call its methods together. The leaders do the work, and everyone learns the outcome."""

    def __init__(
        self,
        player: Player,
        prompts: PromptOrder,
        acceptance: Acceptance,
        concurrency: int,
        mesh: Mesh,
        recover: Callable[[], None],
    ) -> None:
        self._recover, self._waves = recover, itertools.count()
        self._player, self._prompts, self._acceptance, self._mesh = player, prompts, acceptance, mesh
        self._groups_at_once = max(1, concurrency // player.rules.group_size)
        self.cursor = 0  # the position of the next prompt

    def collect(self, wanted: int, max_prompts: int, shelf: Shelf) -> list[GroupReport]:
        """The groups from the cursor up to the `wanted`-th accepted one, in data order.

        Which they are depends on no timing. Groups played beyond them count nowhere.
        """
        groups: list[GroupReport] = []
        accepted = 0
        while accepted < wanted:
            if len(groups) >= max_prompts:
                reasons = ", ".join(f"{n} {reason}" for reason, n in drop_counts(groups).items() if n)
                raise UserError(
                    f"only {accepted} of {len(groups)} prompts gave a group to train on, and a step needs "
                    f"{wanted} (dropped: {reasons}). Fix the cause, or raise rollout.max_refill"
                )
            tries_per_success = (len(groups) + 1) / (accepted + 1)
            count = min(math.ceil((wanted - accepted) * tries_per_success), max_prompts - len(groups))
            for group in self.play(range(self.cursor, self.cursor + count), shelf):
                if accepted < wanted:
                    groups.append(group)
                    accepted += group.dropped is None
                    self.cursor += 1
        return groups

    def play(self, positions: Sequence[int], shelf: Shelf) -> list[GroupReport]:
        """Plays exactly these prompts. What a lost replica left unfinished is played again."""
        reports: dict[int, GroupReport] = {}
        engine = self._player.engine
        while missing := [position for position in positions if position not in reports]:
            groups: list[Group] = []
            claim, label = self._mesh.new_counter(), f"{next(self._waves)}-{self._mesh.rank}"
            if self._mesh.rank in engine.leaders:
                with suppress(EngineLost):
                    run_to_end(
                        self._play_share(missing, groups)
                        if engine.lockstep
                        else self._play_claimed(missing, claim, groups)
                    )
            reports |= {
                r.group_id: r for part in self._mesh.gather(self._store(groups, shelf, label)) for r in part
            }
            if len(reports) < len(positions):
                self._recover()
        return [reports[position] for position in positions]

    async def _play_share(self, positions: Sequence[int], groups: list[Group]) -> None:
        leaders = self._player.engine.leaders
        share = positions[leaders.index(self._mesh.rank) :: len(leaders)]
        for start in range(0, len(share), self._groups_at_once):
            groups += await asyncio.gather(
                *map(self._play_group, share[start : start + self._groups_at_once])
            )

    async def _play_claimed(
        self, positions: Sequence[int], claim: Callable[[], int], groups: list[Group]
    ) -> None:
        """A leader holds at most its fair share at a time, and claims more only as it finishes."""

        async def work() -> None:
            while (claimed := claim()) < len(positions):
                groups.append(await self._play_group(positions[claimed]))

        fair_share = math.ceil(len(positions) / len(self._player.engine.leaders))
        await asyncio.gather(*(work() for _ in range(min(fair_share, self._groups_at_once))))

    async def _play_group(self, position: int) -> Group:
        prompt = self._prompts[position]
        attempts = range(self._player.rules.group_size)
        group = await asyncio.gather(*(self._player.play(prompt, attempt) for attempt in attempts))
        drop_unevenly_graded(group)
        return group

    def _store(self, groups: Sequence[Group], shelf: Shelf, label: str) -> list[GroupReport]:
        if not groups:
            return []
        verdicts = [self._acceptance.judge(group) for group in groups]
        sources = [self._prompts[group[0].group_id].example.source for group in groups]
        kept, played, texts = [], [], []
        for group, verdict, source in zip(groups, verdicts, sources, strict=True):
            kept.append([s for e in group if not (verdict or e.dropped) for s in e.samples()])
            played.append([] if verdict is Dropped.PROMPT_TOO_LONG else group)
            texts += [_trajectory(episode, source, verdict) for episode in played[-1]]
        infos = shelf.write_samples(label, kept)
        file = shelf.write_trajectories(label, texts)
        return [
            GroupReport(
                group[0].group_id, source, verdict, tuple(map(EpisodeReport.of, episodes)), samples, file
            )
            for group, source, verdict, episodes, samples in zip(
                groups, sources, verdicts, played, infos, strict=True
            )
        ]


def _trajectory(episode: Episode, source: str, verdict: Dropped | None) -> Trajectory:
    prompt, response = _as_text(episode.opening), _as_text(episode.continuation)
    dropped = episode.dropped or verdict
    return Trajectory(episode.group_id, episode.episode_id, source, prompt, response, episode.score, dropped)


def _as_text(messages: Sequence[Message]) -> str:
    if len(messages) == 1:
        return str(messages[0].get("content"))
    return "\n\n".join(f"[{message['role']}]\n{message.get('content') or ''}" for message in messages)
