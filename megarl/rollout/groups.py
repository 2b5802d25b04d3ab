"""Which groups are kept, and what the other ranks are told about them."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, pstdev

from megarl.rollout.episode import Episode
from megarl.samples import ROUNDING, Dropped, SampleInfo


@dataclass(frozen=True)
class Acceptance:
    """With neither set, as in evaluation, the usable part of a group is kept."""

    complete: bool = False  # the estimator compares a group's episodes
    varied: bool = False  # dynamic filtering, which cannot judge a group that it sees only in part

    def judge(self, episodes: Sequence[Episode]) -> Dropped | None:
        scores = [episode.score for episode in episodes if episode.score is not None]
        if all(episode.dropped is Dropped.PROMPT_TOO_LONG for episode in episodes):
            return Dropped.PROMPT_TOO_LONG
        if not scores or (len(scores) < len(episodes) and (self.complete or self.varied)):
            return Dropped.INCOMPLETE_GROUP
        equal = math.isclose(min(scores), max(scores), rel_tol=ROUNDING)
        return Dropped.EQUAL_SCORES if self.varied and equal else None


def drop_unevenly_graded(episodes: Sequence[Episode]) -> None:
    """A reward may sit out a whole group. For only some of its episodes, that would count as a score of 0."""
    graded = [episode for episode in episodes if not (episode.dropped or episode.cut_short)]
    for episode in graded:
        if any(episode.abstained - other.abstained for other in graded):
            episode.dropped = Dropped.UNSCORABLE


@dataclass(frozen=True)
class EpisodeReport:
    score: float | None
    dropped: Dropped | None
    turns: int
    response_tokens: int
    truncated: bool
    metrics: Mapping[str, float]

    @classmethod
    def of(cls, episode: Episode) -> "EpisodeReport":
        completions = [turn.completion for turn in episode.turns]
        tokens = sum(len(completion.token_ids) for completion in completions)
        truncated = episode.cut_short or not all(completion.finished for completion in completions)
        return cls(episode.score, episode.dropped, len(completions), tokens, truncated, episode.metrics)


@dataclass(frozen=True)
class GroupReport:
    """Metadata only: tokens and text are in the store."""

    group_id: int
    source: str
    dropped: Dropped | None
    episodes: tuple[EpisodeReport, ...]  # none if the prompt was too long
    samples: tuple[SampleInfo, ...]
    trajectories: str  # the store's file

    @property
    def scores(self) -> list[float]:
        return [episode.score for episode in self.episodes if episode.score is not None]


def drop_counts(groups: Sequence[GroupReport]) -> dict[str, int]:
    counts = Counter(group.dropped for group in groups)
    counts.update(episode.dropped for group in groups for episode in group.episodes)
    return {reason.value: counts[reason] for reason in Dropped}


def extra_means(groups: Sequence[GroupReport]) -> dict[str, float]:
    """The mean of each metric that the rewards gave beside the score."""
    values = defaultdict(list)
    for episode in (episode for group in groups for episode in group.episodes):
        for name, value in episode.metrics.items():
            values[name].append(value)
    return {name: fmean(each) for name, each in values.items()}


def training_metrics(groups: Sequence[GroupReport]) -> dict[str, float]:
    """Over dropped groups too. Leaving them out would make the reward depend on the filter."""
    scores = [score for group in groups for score in group.scores]
    played = [episode for group in groups for episode in group.episodes if episode.turns]
    return {
        **{f"reward/{name}": mean for name, mean in extra_means(groups).items()},
        "reward/mean": fmean(scores),
        "reward/std": pstdev(scores),
        "rollout/prompts": len(groups),
        "rollout/response_tokens": fmean(episode.response_tokens for episode in played),
        "rollout/truncated": fmean(episode.truncated for episode in played),
        "rollout/turns": fmean(episode.turns for episode in played),
        **{f"rollout/dropped/{reason}": count for reason, count in drop_counts(groups).items()},
    }


def evaluation_metrics(groups: Sequence[GroupReport], group_size: int) -> dict[str, float]:
    """For all prompts, and for each data source. A prompt passes if an episode scores 1 or more."""
    sections = {"eval": list(groups)}
    for group in groups:
        sections.setdefault(f"eval/source/{group.source}", []).append(group)
    metrics: dict[str, float] = {
        f"eval/dropped/{reason}": n for reason, n in drop_counts(groups).items() if n
    }
    for prefix, members in sections.items():
        usable = [episode for group in members for episode in group.episodes if episode.score is not None]
        if usable:
            metrics |= {f"{prefix}/{name}": mean for name, mean in extra_means(members).items()}
            metrics[f"{prefix}/mean"] = fmean(score for group in members for score in group.scores)
            metrics[f"{prefix}/pass@{group_size}"] = fmean(max(g.scores) >= 1 for g in members if g.scores)
            metrics[f"{prefix}/length"] = fmean(episode.response_tokens for episode in usable)
    return metrics
