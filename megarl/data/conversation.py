"""Rewrites a conversation for a chat template that cannot take it as it is."""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from megarl.samples import Message

PREFIX = "prefix"
"""Marks an assistant's message that the model's reply continues."""
OPENS_CALL = "opens_call"
"""Holds such a message's text if that starts a tool call. It comes straight after the generation prompt."""


@dataclass(frozen=True)
class CallForm:
    """How a template wants an assistant's earlier tool calls."""

    arguments_as_text: bool = False
    without_content: bool = False  # it writes them only where the content is None
    in_content: bool = False  # it knows nothing of them

    def apply(self, message: Message) -> Message:
        if not (calls := message.get("tool_calls")):
            return message
        functions = [call.get("function", call) for call in calls]
        if self.in_content or (self.without_content and message["content"]):
            written = [f"<tool_call>{json.dumps(each, ensure_ascii=False)}</tool_call>" for each in functions]
            return {
                "role": message["role"],
                "content": "\n".join(filter(None, [message["content"], *written])),
            }
        if self.arguments_as_text:
            calls = [
                call | {"function": _with_text_arguments(each)}
                for call, each in zip(calls, functions, strict=True)
            ]
        return message | {"tool_calls": calls} | ({"content": None} if self.without_content else {})


def _with_text_arguments(function: dict[str, Any]) -> dict[str, Any]:
    given = function.get("arguments", {})
    return function | {
        "arguments": given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
    }


def is_taught(message: Message) -> bool:
    """In supervised training."""
    return message["role"] == "assistant" and message.get("weight") != 0


def with_prefixes_joined(messages: Sequence[Message]) -> list[Message]:
    joined: list[Message] = []
    for message in messages:
        if joined and joined[-1].get(PREFIX) and message["role"] == "assistant":
            message = message | {"content": joined.pop()["content"] + message["content"]}
        joined.append(message)
    return joined


def strictly_alternating(messages: Sequence[Message]) -> list[Message]:
    """The user and then the assistant in turn, with no message empty. Other roles count as the user."""
    merged = [] if messages[0]["role"] != "assistant" else [{"role": "user", "content": " "}]
    for is_assistant, neighbours in groupby(messages, lambda message: message["role"] == "assistant"):
        run = [CallForm(in_content=True).apply(message) for message in neighbours]
        text = "\n\n".join(message["content"] for message in run if message["content"])
        merged.append({"role": "assistant" if is_assistant else "user", "content": text or " "})
    return merged


def with_tools_described(messages: Sequence[Message], tools: Sequence[Any]) -> list[Message]:
    """For a template that knows nothing of tools."""
    call = '<tool_call>{"name": ..., "arguments": {...}}</tool_call>'
    text = "\n".join([f"You may call these tools by writing {call}", *map(json.dumps, tools)])
    if messages[0]["role"] == "system":
        return [{"role": "system", "content": f"{messages[0]['content']}\n\n{text}"}, *messages[1:]]
    return [{"role": "system", "content": text}, *messages]


def with_roles_as_the_user(
    messages: Sequence[Message], roles: Collection[str], keeps_results: bool = False
) -> list[Message]:
    """Each run of messages in these roles becomes the user's. Opening instructions are the system's.

    With `keeps_results`, a tool's messages stay as they are after a message with `tool_calls`.
    """
    converted: list[Message] = []
    if messages and messages[0]["role"] in ("system", "developer") and messages[0]["role"] in roles:
        converted, messages = [messages[0] | {"role": "system"}], messages[1:]
    for is_lost, neighbours in groupby(messages, lambda message: message["role"] in roles):
        run = list(neighbours)
        if keeps_results and converted and converted[-1].get("tool_calls"):
            is_lost = is_lost and any(message["role"] != "tool" for message in run)
        converted += [{"role": "user", "content": "\n".join(m["content"] for m in run)}] if is_lost else run
    return converted
