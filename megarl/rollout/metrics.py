"""Metrics of all ranks' groups. Each rank gives the groups that it ran, and only sums travel."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from megarl.distributed.groups import HostGroup
from megarl.rollout.groups import Group
from megarl.samples import Dropped

Observation = tuple[str, float]


def drop_counts(groups: Sequence[Group], ranks: HostGroup) -> dict[str, int]:
    counts = Counter(group.dropped for group in groups)
    counts.update(episode.dropped for group in groups for episode in group.episodes)
    totals = ranks.add_up({reason.value: counts[reason] for reason in Dropped})
    return {reason: int(total) for reason, total in totals.items()}


def training_metrics(groups: Sequence[Group], ranks: HostGroup) -> dict[str, float]:
    """Over dropped groups too. Leaving them out would make the reward depend on the filter."""
    episodes = [episode for group in groups for episode in group.episodes]
    scores = [score for group in groups for score in group.scores]
    seen = [("reward/mean", score) for score in scores]
    for episode in episodes:
        if episode.turns:
            seen += [
                ("rollout/response_tokens", episode.response_tokens),
                ("rollout/truncated", episode.truncated),
                ("rollout/turns", len(episode.turns)),
            ]
    means = _means(seen, ranks)
    deviations = [("variance", (score - means["reward/mean"]) ** 2) for score in scores]
    return {
        **_means(_extras("reward", groups), ranks),
        **means,
        "reward/std": math.sqrt(_means(deviations, ranks)["variance"]),
        **ranks.add_up({"rollout/prompts": len(groups)}),
        **{f"rollout/dropped/{reason}": count for reason, count in drop_counts(groups, ranks).items()},
    }


def sampled_tokens(groups: Sequence[Group], ranks: HostGroup) -> float:
    own = sum(episode.response_tokens for group in groups for episode in group.episodes)
    return ranks.add_up({"tokens": own})["tokens"]


def evaluation_metrics(groups: Sequence[Group], group_size: int, ranks: HostGroup) -> dict[str, float]:
    """For all prompts, and for each data source. A prompt passes if an episode scores 1 or more."""
    extras: list[Observation] = []
    seen: list[Observation] = []
    for group in groups:
        if not group.scores:
            continue
        scored = [episode for episode in group.episodes if episode.score is not None]
        for prefix in ("eval", f"eval/source/{group.source}"):
            extras += _extras(prefix, [group])
            seen += [(f"{prefix}/mean", score) for score in group.scores]
            seen += [(f"{prefix}/length", episode.response_tokens) for episode in scored]
            seen.append((f"{prefix}/pass@{group_size}", max(group.scores) >= 1))
    dropped = {
        f"eval/dropped/{reason}": count for reason, count in drop_counts(groups, ranks).items() if count
    }
    return {**dropped, **_means(extras, ranks), **_means(seen, ranks)}


def _extras(prefix: str, groups: Sequence[Group]) -> list[Observation]:
    """The numbers that rewards gave beside their scores."""
    return [
        (f"{prefix}/{name}", value)
        for group in groups
        for episode in group.episodes
        for name, value in episode.metrics.items()
    ]


def _means(observations: Iterable[Observation], ranks: HostGroup) -> dict[str, float]:
    values = defaultdict(list)
    for name, value in observations:
        values[name].append(value)
    sums = ranks.add_up({name: math.fsum(each) for name, each in values.items()})
    counts = ranks.add_up({name: len(each) for name, each in values.items()})
    return {name: sums[name] / counts[name] for name in sums}
