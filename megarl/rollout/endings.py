"""Scores the episodes that fail or reach a limit.

The floor is the return of an episode that has stalled or crashed, which must never beat a wrong answer.
"""

from collections.abc import Sequence

from megarl.distributed.groups import HostGroup
from megarl.outcomes import Dropped, Failure, Owner
from megarl.rollout.episode import Episode
from megarl.rollout.groups import Group
from megarl.samples import Ending


def end_at_limit(episode: Episode, on_limit: str) -> None:
    """Applies `on_limit` to an episode that will not be graded."""
    if on_limit == "drop":
        episode.dropped = Dropped.LIMIT
    elif on_limit == "floor":
        episode.gets_floor = episode.earned <= 0
    elif on_limit != "keep":
        episode.turns[-1].reward += float(on_limit)


def end_in_failure(episode: Episode, failure: Failure, owner: Owner, on_error: str) -> None:
    episode.ending, episode.failure, episode.failure_owner = Ending.FAILED, failure, owner
    episode.attempt = None
    if failure.detail:
        episode.notes.setdefault("failure", failure.detail.rpartition("\n")[2])
    if owner is not Owner.POLICY or on_error == "drop":
        episode.dropped = failure.dropped_as(Dropped.ENV_ERROR)
    elif on_error == "floor":
        episode.gets_floor = True
    else:
        episode.turns[-1].reward += float(on_error) - episode.earned


def apply_floor(episodes: Sequence[Episode], at_most: float = 0.0) -> None:
    """Caps the returns of `gets_floor` episodes at `at_most` and at the lowest finished return."""
    floor = min([at_most, *(episode.earned for episode in episodes if episode.has_finished)])
    for episode in episodes:
        if episode.gets_floor and not episode.dropped:
            episode.turns[-1].reward += min(floor - episode.earned, 0)


class SourceFloors:
    """The floors for groups in which no episode has finished, as is usual for a group of one.

    Such a group's floor is the lowest return of its data source, in the latest rollout with a negative one.
    """

    def __init__(self) -> None:
        self.by_source: dict[str, float] = {}

    def apply(self, groups: Sequence[Group], ranks: HostGroup) -> None:
        """All generating ranks call this together, each with its own groups of one rollout."""
        lowest: dict[str, float] = {}
        for group in groups:
            for episode in group.episodes:
                if episode.has_finished and episode.earned < lowest.get(group.source, 0):
                    lowest[group.source] = episode.earned
        self.by_source |= ranks.reduce(lowest, _lowest_by_source) or {}
        for group in groups:
            if not any(episode.has_finished for episode in group.episodes):
                apply_floor(group.episodes, self.by_source.get(group.source, 0.0))


def _lowest_by_source(first: dict[str, float], second: dict[str, float]) -> dict[str, float]:
    return {source: min(first.get(source, 0), second.get(source, 0)) for source in first | second}
