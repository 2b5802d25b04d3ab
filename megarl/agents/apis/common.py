"""A request and its reply, apart from any one interface."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, Protocol

from megarl.chat.message import Json, Message, ToolCall


class Refusal(Exception):
    """The request gets an error, and the episode goes on."""

    def __init__(
        self, message: str, parameter: str | None = None, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.parameter, self.status, self.code = parameter, status, code

    @property
    def is_at_a_limit(self) -> bool:
        """Such a one is part of the task, and agents are written to meet it."""
        return self.code in ("context_length_exceeded", "max_calls")

    @property
    def kind(self) -> str:
        """The same for all that have one cause."""
        return re.sub(r"\d+", "", f"{self.code} {self.parameter or self}")


class ContextFull(Refusal):
    """Each interface words it as its makers do, since agents and their libraries look for those words."""

    def __init__(self, tokens: int, limit: int) -> None:
        super().__init__(
            f"prompt is too long: {tokens} tokens > {limit} maximum", code="context_length_exceeded"
        )
        self.tokens, self.limit = tokens, limit


@dataclass(frozen=True)
class ToolUse:
    """What a request allows."""

    tools: Sequence[Json] = ()  # as Chat Completions has them, which is what templates take
    is_allowed: bool = True
    is_required: bool = False
    name: str | None = None  # of the one that is required
    is_parallel: bool = True


@dataclass(frozen=True)
class Ask:
    """An agent's request, whichever API it came through."""

    messages: Sequence[Message]
    instructions: Sequence[Message] = ()  # these come first, and a later request does not inherit them
    previous: str | None = None  # the id of an answer, whose conversation comes before `messages`
    continues: bool = False  # the last message is the start of the reply
    tool_use: ToolUse = ToolUse()
    max_tokens: int | None = None
    stop: Sequence[str] = ()
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the chat template
    overruled: Mapping[str, Any] = field(default_factory=dict)  # settings on which the run has the say
    stream: bool = False
    model: str | None = None


class Finish(Enum):
    STOP_TOKEN = auto()
    STOP_STRING = auto()
    TOOL_CALLS = auto()
    TOKEN_LIMIT = auto()
    CONTEXT_LIMIT = auto()

    @property
    def is_cut_off(self) -> bool:
        return self in (Finish.TOKEN_LIMIT, Finish.CONTEXT_LIMIT)


@dataclass(frozen=True)
class Answer:
    id: str
    text: str  # without reasoning, tool calls or the stop string
    reasoning: str
    calls: Sequence[ToolCall]
    finish: Finish
    stop_string: str | None
    prompt_tokens: int
    sampled_tokens: int
    reasoning_tokens: int  # of the sampled ones


class Api(Protocol):
    """Each module beside this one is one. `request` is the body that `read` was given."""

    def read(self, request: Json) -> Ask: ...

    def write(self, request: Json, answer: Answer) -> Json: ...

    def stream(self, request: Json, answer: Answer) -> Iterator[str]:
        """Server-sent events."""

    def error(self, refusal: Refusal) -> Json: ...


def arguments_text(call: ToolCall) -> str:
    return json.dumps(call.arguments, ensure_ascii=False)


def named_event(kind: str, **fields: Any) -> str:
    return f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n"
