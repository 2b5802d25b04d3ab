"""The interface between the episode runner and an environment, and the task of a single reply."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Protocol

from megarl.chat.message import Message
from megarl.data.rows import Example
from megarl.samples import Reply


@dataclass(frozen=True)
class FirstMessages:
    """The messages and tools with which a task starts an episode."""

    messages: list[Message]
    tools: Sequence[Any] = ()  # their schemas, for the chat template


@dataclass(frozen=True)
class Feedback:
    """A task's response to one reply."""

    reward: float
    done: bool
    observation: Sequence[Message] = ()
    metrics: Mapping[str, float] = field(default_factory=dict)
    context: Sequence[Message] | None = None  # replaces the conversation so far


class Task(Protocol):
    """The environment of one episode. Its methods may raise `Failure`."""

    async def reset(self, example: Example, seed: int) -> FirstMessages: ...

    async def step(self, reply: Reply) -> Feedback: ...


class Tasks(Protocol):
    """Opens a `Task` for each episode."""

    def open(self, alone: bool = False) -> AbstractAsyncContextManager[Task]:
        """With `alone`, the task gets its own process, because it may have crashed a shared one."""


class SingleReply:
    """The default task: the row's prompt and one reply, which the reward functions then grade."""

    def open(self, alone: bool = False) -> AbstractAsyncContextManager[Task]:
        return nullcontext(self)

    async def reset(self, example: Example, seed: int) -> FirstMessages:
        return FirstMessages(example.messages)

    async def step(self, reply: Reply) -> Feedback:
        return Feedback(0.0, done=True)
