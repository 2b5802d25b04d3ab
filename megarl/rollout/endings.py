"""Retries failed episodes, and scores those that still fail or that reach a limit."""

from collections.abc import Awaitable, Callable

from megarl.outcomes import REPEATS, Cause, Dropped, Failure, Owner
from megarl.processes.retries import Tries
from megarl.rollout.episode import Episode
from megarl.samples import Ending

_RETRIES = 2  # of an environment or an agent that fails before the policy's first reply


async def play_with_retries(
    new_episode: Callable[[], Episode], play: Callable[[Episode, bool], Awaitable[None]], on_error: str
) -> Episode:
    """Runs an episode, and reruns it until it succeeds or its failure is final.

    `play(episode, alone)` fills in the episode or raises `Failure`. With `alone`, it uses its own process.
    """
    tries, alone = Tries(_RETRIES), False
    while True:
        episode = new_episode()
        try:
            await play(episode, alone)
        except Failure as failure:
            if owner := await tries.final_owner(failure, acts_for_policy=bool(episode.turns)):
                _end_in_failure(episode, failure, owner, on_error)
                return episode
            alone |= failure.cause is Cause.KILLED or tries.repeats[Cause.LOST] >= REPEATS
        else:
            return episode


def end_at_limit(episode: Episode, on_limit: str) -> None:
    """Applies `on_limit` to an episode that will not be graded."""
    if on_limit == "drop":
        episode.dropped = Dropped.LIMIT
    elif on_limit == "floor":
        episode.gets_floor = episode.earned <= 0
    elif on_limit != "keep":
        episode.turns[-1].reward += float(on_limit)


def _end_in_failure(episode: Episode, failure: Failure, owner: Owner, on_error: str) -> None:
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
