"""The state of an episode, which the runner and then the scorer fill in."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from megarl.chat.message import Message, as_dicts
from megarl.data.rows import Example
from megarl.outcomes import Dropped, Failure, Owner
from megarl.rollout.attempt import Attempt, Verdict
from megarl.rollout.record import EpisodeRecord, Turn
from megarl.rollout.task import Feedback
from megarl.samples import Ending, MessageDict, Sample, Scoring


@dataclass
class Episode:
    """One attempt at a prompt: its messages, how it ended, and its rewards."""

    group_id: int
    episode_id: int
    example: Example
    record: EpisodeRecord | None = None  # once the task is reset
    opening: list[Message] = field(default_factory=list)
    tools: Sequence[Any] = ()  # the schemas that the last reply was offered
    continuation: list[MessageDict] = field(default_factory=list)  # replies and observations
    logged: list[MessageDict] = field(default_factory=list)  # also turn numbers and replaced history
    tree: list[MessageDict] = field(default_factory=list)  # an agent's messages, in all their branches
    notes: dict[str, str] = field(default_factory=dict)  # an agent's output, and why it failed
    has_own_score: bool = False  # the agent returned a score, so no reward function is called
    ending: Ending = Ending.FAILED
    dropped: Dropped | None = None
    failure: Failure | None = None  # of its environment or agent
    failure_owner: Owner | None = None
    gets_floor: bool = False  # the floor is applied once its group is graded
    refusals: list[str] = field(default_factory=list)  # the endpoint's error for each rejected request
    env_metrics: dict[str, float] = field(default_factory=dict)
    attempt: Attempt | None = None  # if the reward functions are to grade it
    verdicts: dict[str, Verdict] = field(default_factory=dict)  # by the function's name
    grading_failed: Dropped | None = None
    metrics: dict[str, float] = field(default_factory=dict)  # from the verdicts
    deciding_score: float = 0.0  # the episode has passed if this is 1 or more

    @property
    def turns(self) -> list[Turn]:
        return self.record.turns if self.record else []

    @property
    def score(self) -> float | None:
        return None if self.dropped else self.earned

    @property
    def earned(self) -> float:
        return sum(turn.reward for turn in self.turns)

    @property
    def has_finished(self) -> bool:
        """Whether the episode was scored on its own answer, and not on a limit or a failure."""
        is_graded = self.attempt is not None or self.has_own_score
        is_whole = is_graded or not (self.cut_short or self.failure)
        return is_whole and not (self.dropped or self.grading_failed)

    @property
    def function_rewards(self) -> dict[str, float]:
        """The score of each reward function, before weighting."""
        return {name: verdict.score for name, verdict in self.verdicts.items() if verdict.score is not None}

    @property
    def response_tokens(self) -> int:
        return sum(len(turn.completion.token_ids) for turn in self.turns)

    @property
    def cut_short(self) -> bool:
        return self.ending in (Ending.TURN_LIMIT, Ending.CONTEXT_LIMIT)

    @property
    def truncated(self) -> bool:
        return self.cut_short or not all(turn.completion.finished for turn in self.turns)

    def samples(self) -> Iterator[Sample]:
        assert self.record
        scoring = Scoring(self.example.source, self.function_rewards)
        return self.record.samples(self.group_id, self.episode_id, scoring)

    def note_reply(self, text: str) -> None:
        self.continuation.append({"role": "assistant", "content": text})
        logged = {"role": "assistant", "content": self.turns[-1].reply.text, "turn": len(self.turns)}
        self.logged.append(logged)

    def note_feedback(self, feedback: Feedback) -> None:
        self.turns[-1].reward = feedback.reward
        if feedback.context is not None:
            self.logged += [{"role": "history replaced by", "content": ""}, *as_dicts(feedback.context)]
        self.logged += as_dicts(feedback.observation)
        self.continuation += as_dicts(feedback.observation)
        for name, value in feedback.metrics.items():
            self.env_metrics[name] = self.env_metrics.get(name, 0) + value
