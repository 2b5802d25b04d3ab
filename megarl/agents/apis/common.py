"""Requests, replies and errors, in a form that is the same for all three APIs."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Protocol

from megarl.chat.message import Json, Message, ToolCall


class ApiError(Exception):
    """A rejected request. The agent gets an HTTP error, and the episode goes on."""

    def __init__(
        self, message: str, parameter: str | None = None, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.parameter, self.status, self.code = parameter, status, code

    @property
    def is_limit(self) -> bool:
        """Whether the request hit a limit. Limits are part of the task, and agents expect them."""
        return self.code in ("context_length_exceeded", "max_calls")

    @property
    def kind(self) -> str:
        """A key that all errors with the same cause share."""
        return re.sub(r"\d+", "", f"{self.code} {self.parameter or self}")


class ContextTooLong(ApiError):
    """The prompt is too long. Each API uses its vendor's wording, which agents and their SDKs match on."""

    def __init__(self, tokens: int, limit: int) -> None:
        message = f"prompt is too long: {tokens} tokens > {limit} maximum"
        super().__init__(message, code="context_length_exceeded")
        self.tokens, self.limit = tokens, limit


@dataclass(frozen=True)
class ToolUse:
    """The tools that a request offers, and its `tool_choice`."""

    tools: Sequence[Json] = ()  # in the shape of Chat Completions, which templates take
    is_allowed: bool = True
    is_required: bool = False
    name: str | None = None  # of the tool that must be called
    is_parallel: bool = True
    allowed: Sequence[str] | None = None  # the names that may be called, if not all
    deferred: Sequence[Json] = ()  # tools that the model sees only in a search's result
    strict: frozenset[str] = frozenset()  # the names of the tools whose arguments must fit their schema


@dataclass(frozen=True)
class ApiRequest:
    """An agent's request, whichever API it came through."""

    messages: Sequence[Message]
    instructions: Sequence[Message] = ()  # these come first, and a later request does not inherit them
    previous: str | None = None  # the id of an earlier reply, whose conversation comes before `messages`
    continues: bool = False  # the last message is the start of the reply
    tool_use: ToolUse = ToolUse()
    response_schema: Json | None = None  # the JSON schema of a reply without calls
    max_tokens: int | None = None
    stop: Sequence[str] = ()
    variables: Json = field(default_factory=dict)  # for the chat template
    overruled: Json = field(default_factory=dict)  # parameters that the run's settings override
    stream: bool = False
    model: str | None = None


class FinishReason(Enum):
    """Why a reply ended. The values are Anthropic's, whose API alone distinguishes all five."""

    STOP_TOKEN = "end_turn"
    STOP_STRING = "stop_sequence"
    TOOL_CALLS = "tool_use"
    TOKEN_LIMIT = "max_tokens"
    CONTEXT_LIMIT = "model_context_window_exceeded"

    @property
    def is_cut_off(self) -> bool:
        return self in (FinishReason.TOKEN_LIMIT, FinishReason.CONTEXT_LIMIT)


@dataclass(frozen=True)
class ApiReply:
    """The policy's reply to a request, before an API formats it."""

    id: str
    text: str  # without reasoning, tool calls or the stop string
    reasoning: str
    calls: Sequence[ToolCall]
    finish: FinishReason
    stop_string: str | None
    prompt_tokens: int
    sampled_tokens: int
    reasoning_tokens: int  # included in `sampled_tokens`


class Api(Protocol):
    """An HTTP API, which each of `chat_completions`, `responses` and `messages` implements as a module."""

    KEEP_ALIVE: str  # an event that its clients skip

    def read(self, body: Json) -> ApiRequest: ...

    def write(self, body: Json, reply: ApiReply) -> Json: ...

    def stream(self, body: Json, reply: ApiReply) -> Iterator[str]:
        """The reply as server-sent events."""


def named_event(kind: str, **fields: Any) -> str:
    return f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n"
