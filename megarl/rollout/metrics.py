"""Rollout and evaluation metrics. Each rank passes the groups that it ran, and only sums are exchanged."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

from megarl.distributed.groups import HostGroup
from megarl.outcomes import Dropped
from megarl.rollout.groups import Group, are_equal
from megarl.samples import SampleIndex

Observation = tuple[str, float]


def drop_counts(groups: Sequence[Group], ranks: HostGroup) -> dict[str, int]:
    counts = Counter(group.dropped for group in groups)
    counts.update(episode.dropped for group in groups for episode in group.episodes)
    totals = ranks.add_up({reason.value: counts[reason] for reason in Dropped})
    return {reason: int(total) for reason, total in totals.items()}


def training_metrics(
    groups: Sequence[Group], ranks: HostGroup, is_interactive: bool = False
) -> dict[str, float]:
    """Dropped groups are included, since the mean reward would otherwise depend on the filter."""
    episodes = [episode for group in groups for episode in group.episodes]
    scores = [score for group in groups for score in group.scores]
    observed = [("reward/mean", score) for score in scores]
    for group in groups:
        observed += [(f"reward/source/{group.source}", score) for score in group.scores]
        if group.scores:
            observed.append(("reward/zero_variance", are_equal(group.scores)))
    for episode in episodes:
        if episode.attempt:
            observed.append(("reward/failed", bool(episode.grading_failed)))
        if episode.turns:
            observed += [
                ("rollout/response_tokens", episode.response_tokens),
                ("rollout/truncated", episode.truncated),
                ("rollout/turns", len(episode.turns)),
            ]
        if is_interactive:
            observed.append(("rollout/failed", bool(episode.failure)))
            observed.append(("rollout/refusals", len(episode.refusals)))
    means = _means(observed, ranks)
    deviations = [("variance", (score - means["reward/mean"]) ** 2) for score in scores]
    return {
        **_means(_named("reward", [episode.metrics for episode in episodes]), ranks),
        **_means(_named("env", [episode.env_metrics for episode in episodes]), ranks),
        **means,
        "reward/std": math.sqrt(_means(deviations, ranks)["variance"]),
        **ranks.add_up({"rollout/prompts": len(groups)}),
        **{f"rollout/dropped/{reason}": count for reason, count in drop_counts(groups, ranks).items()},
    }


def sampled_tokens(groups: Sequence[Group], ranks: HostGroup) -> float:
    local = sum(episode.response_tokens for group in groups for episode in group.episodes)
    return ranks.add_up({"tokens": local})["tokens"]


def staleness_metrics(index: SampleIndex, step: int) -> dict[str, float]:
    """By how many versions the step's sampled tokens lag behind the weights that it begins with."""
    known = [(info.versions, info.trained) for info in index.infos if info.versions]
    if not known:
        return {"rollout/staleness_mean": 0.0, "rollout/staleness_max": 0}
    lag = math.fsum((step - 1 - versions.mean) * tokens for versions, tokens in known)
    return {
        "rollout/staleness_mean": lag / int(index.trained.sum()),
        "rollout/staleness_max": step - 1 - min(versions.oldest for versions, _ in known),
    }


def evaluation_metrics(
    groups: Sequence[Group], group_size: int, pass_at: Sequence[int] | None, ranks: HostGroup
) -> dict[str, float]:
    """Metrics overall and by data source. An unscored episode is left out of means, and fails pass@k.

    Without `pass_at`, k is the group's size, and only a reward in whole numbers has a pass@k.
    """
    if pass_at is None:
        is_continuous = any(episode.deciding_score % 1 for group in groups for episode in group.episodes)
        pass_at = () if ranks.reduce(is_continuous, max) else [group_size]
    extras: list[Observation] = []
    observed: list[Observation] = []
    for group in groups:
        scored = [episode for episode in group.episodes if episode.score is not None]
        passed = sum(episode.deciding_score >= 1 for episode in scored)
        for prefix in _prefixes(group):
            extras += _named(prefix, [episode.metrics for episode in group.episodes])
            observed += [(f"{prefix}/mean", score) for score in group.scores]
            observed += [(f"{prefix}/length", episode.response_tokens) for episode in scored]
            observed.append((f"{prefix}/scored", len(scored) / group_size))
            observed += [(f"{prefix}/pass@{k}", pass_at_k(group_size, passed, k)) for k in set(pass_at)]
    drops = drop_counts(groups, ranks)
    dropped = {f"eval/dropped/{reason}": count for reason, count in drops.items() if count}
    means = _means(observed, ranks)
    errors = _standard_errors(groups, means, ranks)
    counts = ranks.add_up(Counter(f"{prefix}/prompts" for group in groups for prefix in _prefixes(group)))
    env = _named("eval/env", [episode.env_metrics for group in groups for episode in group.episodes])
    return {**dropped, **counts, **_means(env, ranks), **_means(extras, ranks), **means, **errors}


def pass_at_k(episodes: int, passed: int, k: int) -> float:
    """The probability that at least one of `k` episodes, drawn without replacement, has passed."""
    return 1 - math.comb(episodes - passed, k) / math.comb(episodes, k)


def _prefixes(group: Group) -> tuple[str, str]:
    return "eval", f"eval/source/{group.source}"


def _standard_errors(
    groups: Sequence[Group], means: Mapping[str, float], ranks: HostGroup
) -> dict[str, float]:
    """The standard error of each mean, clustered by prompt, as a prompt's episodes are not independent."""
    squares: dict[str, float] = defaultdict(float)
    episodes: Counter[str] = Counter()
    prompts: Counter[str] = Counter()
    for group in groups:
        for prefix in _prefixes(group) if group.scores else ():
            squares[prefix] += sum(score - means[f"{prefix}/mean"] for score in group.scores) ** 2
            episodes[prefix] += len(group.scores)
            prompts[prefix] += 1
    all_squares, all_episodes = ranks.add_up(squares), ranks.add_up(episodes)
    return {
        f"{prefix}/stderr": math.sqrt(all_squares[prefix] * count / (count - 1)) / all_episodes[prefix]
        for prefix, count in ranks.add_up(prompts).items()
        if count > 1
    }


def _named(prefix: str, metrics: Iterable[Mapping[str, float]]) -> list[Observation]:
    """Prefixes the metrics that episodes got from an environment, or from reward functions beside a score."""
    return [(f"{prefix}/{name}", value) for of_episode in metrics for name, value in of_episode.items()]


def _means(observations: Iterable[Observation], ranks: HostGroup) -> dict[str, float]:
    values = defaultdict(list)
    for name, value in observations:
        values[name].append(value)
    sums = ranks.add_up({name: math.fsum(series) for name, series in values.items()})
    counts = ranks.add_up({name: len(series) for name, series in values.items()})
    return {name: sums[name] / counts[name] for name in sums}
