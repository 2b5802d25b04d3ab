"""The episode loop's view of an environment, and the environment of a single graded reply."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from megarl.data.rows import Example
from megarl.rewards.grader import Grader
from megarl.rewards.signatures import Attempt
from megarl.samples import Message, Reply


@dataclass(frozen=True)
class Feedback:
    reward: float
    done: bool
    observation: Sequence[Message] = ()
    metrics: Mapping[str, float] = field(default_factory=dict)
    context: Sequence[Message] | None = None  # replaces the conversation so far
    abstained: frozenset[str] = frozenset()  # the rewards that had no part in it
    function_rewards: Mapping[str, float] = field(default_factory=dict)  # each reward function's own score


class Task(Protocol):
    """One instance an episode. `reset` and `step` may raise `Unusable`."""

    tools: list[Any]  # for the chat template, once it is reset

    async def reset(self, example: Example, seed: int) -> list[Message]: ...

    async def step(self, reply: Reply) -> Feedback: ...

    async def close(self) -> None: ...


class GradedReply:
    def __init__(self, grader: Grader) -> None:
        self._grader = grader
        self.tools: list[Any] = []

    async def reset(self, example: Example, seed: int) -> list[Message]:
        self._example = example
        return example.messages

    async def step(self, reply: Reply) -> Feedback:
        attempt = Attempt(**vars(self._example), response=reply.text, token_ids=list(reply.token_ids))
        grade = await self._grader.grade(attempt)
        assert grade.score is not None
        return Feedback(
            grade.score,
            done=True,
            metrics=grade.metrics,
            abstained=grade.abstained,
            function_rewards=grade.function_rewards,
        )

    async def close(self) -> None:
        pass
