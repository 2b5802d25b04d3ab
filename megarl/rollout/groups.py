"""A prompt's episodes together, and whether they are trained on."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from megarl.rollout.runner import Episode
from megarl.samples import ROUNDING, Dropped, Message, Sample, Trajectory


@dataclass(frozen=True)
class Acceptance:
    """With neither set, as in evaluation, the usable part of a group is kept."""

    complete: bool = False  # the estimator compares a group's episodes
    varied: bool = False  # dynamic filtering, which cannot judge a group that it sees only in part

    def reason_to_drop(self, episodes: Sequence[Episode]) -> Dropped | None:
        scores = [episode.score for episode in episodes if episode.score is not None]
        if all(episode.dropped is Dropped.PROMPT_TOO_LONG for episode in episodes):
            return Dropped.PROMPT_TOO_LONG
        if not scores or (len(scores) < len(episodes) and (self.complete or self.varied)):
            return Dropped.INCOMPLETE_GROUP
        equal = math.isclose(min(scores), max(scores), rel_tol=ROUNDING)
        return Dropped.EQUAL_SCORES if self.varied and equal else None


@dataclass(frozen=True)
class Group:
    """It stays on the rank that ran it."""

    group_id: int
    source: str
    dropped: Dropped | None
    episodes: Sequence[Episode]  # none if the prompt was too long

    @classmethod
    def of(cls, episodes: Sequence[Episode], acceptance: Acceptance) -> "Group":
        _drop_unevenly_graded(episodes)
        dropped, first = acceptance.reason_to_drop(episodes), episodes[0]
        return cls(
            first.group_id, first.source, dropped, [] if dropped is Dropped.PROMPT_TOO_LONG else episodes
        )

    @property
    def scores(self) -> list[float]:
        return [episode.score for episode in self.episodes if episode.score is not None]

    def samples(self) -> list[Sample]:
        kept = [] if self.dropped else [episode for episode in self.episodes if not episode.dropped]
        return [sample for episode in kept for sample in episode.samples()]

    def trajectories(self) -> list[Trajectory]:
        return [
            Trajectory(
                group_id=self.group_id,
                episode_id=episode.episode_id,
                source=self.source,
                prompt=_as_text(episode.opening),
                response=_as_text(episode.continuation),
                reward=episode.score,
                dropped=episode.dropped or self.dropped,
            )
            for episode in self.episodes
        ]


def _drop_unevenly_graded(episodes: Sequence[Episode]) -> None:
    """A reward may sit out a whole group. For only some of its episodes, that would count as a score of 0."""
    graded = [episode for episode in episodes if not (episode.dropped or episode.cut_short)]
    for episode in graded:
        if any(episode.abstained - other.abstained for other in graded):
            episode.dropped = Dropped.UNSCORABLE


def _as_text(messages: Sequence[Message]) -> str:
    if len(messages) == 1:
        return str(messages[0].get("content"))
    return "\n\n".join(f"[{message['role']}]\n{message.get('content') or ''}" for message in messages)
