"""The episode loop's view of an environment, and the environment of a single graded reply."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from megarl.data.dataset import Example
from megarl.rewards.grader import Grader
from megarl.samples import Message, Reply


@dataclass(frozen=True)
class Feedback:
    reward: float
    done: bool
    observation: Sequence[Message] = ()
    metrics: Mapping[str, float] = field(default_factory=dict)


class Task(Protocol):
    """One instance an episode. Either method may raise `Unusable`."""

    async def reset(self, example: Example, seed: int) -> list[Message]: ...

    async def step(self, reply: Reply) -> Feedback: ...


class GradedReply:
    def __init__(self, grader: Grader) -> None:
        self._grader = grader

    async def reset(self, example: Example, seed: int) -> list[Message]:
        self._example = example
        return example.messages

    async def step(self, reply: Reply) -> Feedback:
        grade = await self._grader.grade(self._example.row, self._example.messages, reply)
        return Feedback(grade.score, done=True, metrics=grade.metrics)
