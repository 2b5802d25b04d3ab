"""The ways in which an episode, or a call made for it, can fail, and who is responsible for each."""

from enum import Enum, StrEnum, auto

REPEATS = 3
"""How often work is repeated after an outside signal, before the work itself is blamed for the signal."""


class Unscorable(Exception):
    """Raise it in an environment, an agent or a reward to drop the episode at no cost to the policy."""


class Owner(Enum):
    """Who is responsible for a failure, which decides what happens to the episode."""

    POLICY = auto()  # the episode gets the floor, or what `env.on_error` says
    SERVICE = auto()  # the work is retried, and if it still fails the episode is dropped
    STOP = auto()  # an outside signal: the work is repeated, and no failure is counted


class Cause(StrEnum):
    """What went wrong in an episode or a call."""

    RAISED = auto()
    CRASHED = auto()  # its process exited, or died of a signal that it caused itself
    TIMED_OUT = auto()
    AT_A_LIMIT = auto()  # an agent failed because it hit a limit, so `env.on_limit` applies
    KILLED = auto()  # its process got SIGTERM, SIGKILL, SIGINT or SIGHUP from outside
    LOST = auto()  # a process that it shared with other episodes has ended
    UNANSWERED = auto()  # an agent has given up waiting for the engine
    MISUSED = auto()  # the user's code broke our interface, such as by returning the wrong type
    UNSCORABLE = auto()
    NO_TOKENS = auto()
    MISALIGNED_LOGPROBS = auto()
    PROMPT_TOO_LONG = auto()


class Dropped(StrEnum):
    """Why an episode or a group is left out. Each is counted as `rollout/dropped/<reason>`."""

    # Episodes
    UNSCORABLE = auto()
    REWARD_ERROR = auto()
    ENV_ERROR = auto()
    TIMEOUT = auto()
    NO_TOKENS = auto()
    MISALIGNED_LOGPROBS = auto()
    LIMIT = auto()
    # Groups
    PROMPT_TOO_LONG = auto()
    INCOMPLETE_GROUP = auto()
    EQUAL_SCORES = auto()


_DROPPED_AS = {
    Cause.TIMED_OUT: Dropped.TIMEOUT,
    Cause.UNANSWERED: Dropped.TIMEOUT,
    Cause.UNSCORABLE: Dropped.UNSCORABLE,
    Cause.NO_TOKENS: Dropped.NO_TOKENS,
    Cause.MISALIGNED_LOGPROBS: Dropped.MISALIGNED_LOGPROBS,
    Cause.PROMPT_TOO_LONG: Dropped.PROMPT_TOO_LONG,
}
_FAULTS = (Cause.RAISED, Cause.CRASHED, Cause.TIMED_OUT, Cause.AT_A_LIMIT, Cause.KILLED)


class Failure(Exception):
    """The failure of one episode or one call. The run goes on. `detail` is often a traceback."""

    def __init__(self, cause: Cause, detail: str = "") -> None:
        super().__init__(cause, detail)
        self.cause, self.detail = cause, detail

    def __str__(self) -> str:
        return self.detail or self.cause

    def owner(self, acts_for_policy: bool, repeats: int) -> Owner:
        """Who is responsible, given that the work was already repeated `repeats` times for this cause.

        An environment or an agent `acts_for_policy` from the policy's first reply on. A grader never does.
        """
        if self.cause in (Cause.KILLED, Cause.LOST) and repeats < REPEATS:
            return Owner.STOP
        return Owner.POLICY if acts_for_policy and self.cause in _FAULTS else Owner.SERVICE

    @property
    def may_pass(self) -> bool:
        """Whether the failure may be transient, so that a retry can succeed."""
        return self.cause in (Cause.RAISED, Cause.CRASHED, Cause.TIMED_OUT, Cause.UNANSWERED)

    def dropped_as(self, error: Dropped) -> Dropped:
        """The reason under which the episode is counted. `error` is the failing component's default."""
        return _DROPPED_AS.get(self.cause, error)
