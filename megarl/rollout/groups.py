"""Groups of episodes, and the rule that decides whether a group is trained on."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from megarl.chat.message import Json, as_dicts
from megarl.outcomes import Dropped
from megarl.rollout.episode import Episode
from megarl.samples import ROUNDING, MessageDict, Sample, Trajectory


@dataclass(frozen=True)
class Acceptance:
    """What a group needs to be trained on. With neither flag, as in evaluation, a partial group is kept."""

    complete: bool = False  # every episode has a score, as the estimator compares them
    varied: bool = False  # the scores differ (dynamic filtering), which needs a complete group too

    def reason_to_drop(self, episodes: Sequence[Episode]) -> Dropped | None:
        scores = [episode.score for episode in episodes if episode.score is not None]
        if all(episode.dropped is Dropped.PROMPT_TOO_LONG for episode in episodes):
            return Dropped.PROMPT_TOO_LONG
        if not scores or (len(scores) < len(episodes) and (self.complete or self.varied)):
            return Dropped.INCOMPLETE_GROUP
        return Dropped.EQUAL_SCORES if self.varied and are_equal(scores) else None


def are_equal(scores: Sequence[float]) -> bool:
    return math.isclose(min(scores), max(scores), rel_tol=ROUNDING)


@dataclass(frozen=True)
class Group:
    """The scored episodes of one prompt. A group stays on the rank that generated it."""

    group_id: int
    source: str
    dropped: Dropped | None
    episodes: Sequence[Episode]  # none if the prompt was too long

    @classmethod
    def of(cls, episodes: Sequence[Episode], acceptance: Acceptance) -> "Group":
        dropped, first = acceptance.reason_to_drop(episodes), episodes[0]
        episodes = [] if dropped is Dropped.PROMPT_TOO_LONG else episodes
        return cls(first.group_id, first.example.source, dropped, episodes)

    @property
    def scores(self) -> list[float]:
        return [episode.score for episode in self.episodes if episode.score is not None]

    def samples(self) -> list[Sample]:
        kept = [] if self.dropped else [episode for episode in self.episodes if not episode.dropped]
        return [sample for episode in kept for sample in episode.samples()]

    def trajectories(self) -> list[Trajectory]:
        return list(map(self._trajectory, self.episodes))

    def _trajectory(self, episode: Episode) -> Trajectory:
        extracted, notes, opening = None, dict(episode.notes), as_dicts(episode.opening)
        for function, verdict in episode.verdicts.items():
            for name, text in verdict.notes.items():
                if name in ("extracted", "pred") and extracted is None:  # `pred` is verl's name for it
                    extracted = text
                else:
                    notes[f"{function}/{name}"] = text
        return Trajectory(
            group_id=self.group_id,
            episode_id=episode.episode_id,
            source=self.source,
            prompt=_as_text(opening),
            response=_as_text(episode.logged or episode.continuation),
            reward=episode.score,
            dropped=episode.dropped or self.dropped,
            row_id=episode.example.id,
            answer=episode.example.row.get("answer"),
            scores=episode.function_rewards,
            metrics={
                name: float(value)
                for name, value in (episode.env_metrics | episode.metrics).items()
                if name not in episode.verdicts
            },
            extracted=extracted,
            prompt_tokens=len(episode.turns[0].prompt) if episode.turns else 0,
            response_tokens=episode.response_tokens,
            ending=episode.ending,
            notes=notes,
            messages=episode.tree or _with_tools([*opening, *episode.logged], list(episode.tools)),
        )


def _with_tools(messages: list[MessageDict], tools: list[Json]) -> list[MessageDict]:
    return [messages[0] | {"tools": tools}, *messages[1:]] if tools else messages


def _as_text(messages: Sequence[MessageDict]) -> str:
    if len(messages) == 1:
        return _content_text(messages[0])
    return "\n\n".join(f"[{message['role']}]\n{_content_text(message)}" for message in messages)


def _content_text(message: MessageDict) -> str:
    """A part that is not text shows as its type, as in `<image>`."""
    content = message.get("content") or ""
    if isinstance(content, str):
        return content
    return "".join(part["text"] if "text" in part else f"<{part['type']}>" for part in content)
