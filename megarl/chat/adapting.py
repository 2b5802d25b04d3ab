"""Rewrites a conversation for a chat template that cannot take it as it is."""

import json
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from megarl.chat.message import Json, Message, ToolCall
from megarl.samples import MessageDict

TOOL_INSTRUCTION = (
    'You may call these tools by writing <tool_call>{"name": ..., "arguments": {...}}</tool_call>'
)
_WRAPPED_RESULT = re.compile(r"<tool_response>\n?(.*?)\n?</tool_response>", re.DOTALL)


@dataclass(frozen=True)
class CallForm:
    """How a template wants an assistant's earlier tool calls."""

    arguments_as_text: bool = False
    without_content: bool = False  # it writes them only where the content is None
    name_in_id: bool = False  # it writes a call's id, and not its name
    in_content: bool = False  # it knows nothing of them

    def as_dict(self, message: Message) -> MessageDict:
        """What the template is given for a message."""
        fields = message.as_dict()
        if "reasoning_content" in fields:  # each template reads one of these three, if any
            fields["thinking"] = fields["reasoning"] = fields["reasoning_content"]
        for call in fields.get("tool_calls", ()) if self.arguments_as_text else ():
            if not isinstance(arguments := call["function"]["arguments"], str):
                call["function"]["arguments"] = json.dumps(arguments, ensure_ascii=False)
        if self.without_content and "tool_calls" in fields:
            fields["content"] = None
        return fields


def with_calls_as_text(message: Message, written: str | None = None) -> Message:
    """The calls follow the message's words, as they are `written`, or else in Hermes's format."""
    if not (calls := message.calls):
        return message
    if written is not None:
        return Message.of(message.role, message.text + written)
    functions = (json.dumps(call.as_dict()["function"], ensure_ascii=False) for call in calls)
    lines = [message.text, *(f"<tool_call>{function}</tool_call>" for function in functions)]
    return Message.of(message.role, "\n".join(filter(None, lines)))


def with_names_in_ids(messages: Sequence[Message]) -> list[Message]:
    """Kimi's ids are `functions.NAME:N`, with N counted through the conversation."""
    renamed, ids, unanswered, count = [], dict[str | None, str](), list[str](), 0
    for message in messages:
        if calls := message.calls:
            unanswered = [f"functions.{call.name}:{number}" for number, call in enumerate(calls, count)]
            ids = {call.id: own for call, own in zip(calls, unanswered, strict=True)}
            named = [
                ToolCall(call.name, call.arguments, own) for call, own in zip(calls, unanswered, strict=True)
            ]
            message, count = (
                Message.of(message.role, message.text, message.reasoning, named),
                count + len(calls),
            )
        elif message.role == "tool" and unanswered:
            in_order = unanswered.pop(0)
            message = replace(message, call_id=ids.get(message.call_id or None, in_order))
        renamed.append(message)
    return renamed


def with_prefixes_joined(messages: Sequence[Message]) -> list[Message]:
    """A prefix and the reply that has continued it are one message."""
    joined: list[Message] = []
    for message in messages:
        if joined and joined[-1].is_prefix and message.role == "assistant":
            message = message.with_text(joined.pop().text + message.text)
        joined.append(message)
    return joined


def with_results_unwrapped(messages: Sequence[Message]) -> list[Message]:
    """For a template that puts `<tool_response>` around a result, which some data sets have done already."""
    unwrapped: list[Message] = []
    for message in messages:
        is_wrapped = message.role == "tool" and message.text.lstrip().startswith("<tool_response>")
        if is_wrapped and not _WRAPPED_RESULT.sub("", message.text).strip():
            unwrapped += map(message.with_text, _WRAPPED_RESULT.findall(message.text))
        else:
            unwrapped.append(message)
    return unwrapped


def with_words_as_reasoning(message: Message) -> Message:
    """gpt-oss's template refuses words beside both reasoning and a call."""
    if not (message.calls and message.reasoning and message.text):
        return message
    return Message.of(message.role, "", f"{message.reasoning}\n{message.text}", message.calls)


def strictly_alternating(messages: Sequence[Message]) -> list[Message]:
    """The user and then the assistant in turn, with no message empty. Other roles count as the user."""
    merged = [] if messages[0].role != "assistant" else [Message.of("user", " ")]
    for is_assistant, neighbours in groupby(messages, lambda message: message.role == "assistant"):
        text = "\n\n".join(filter(None, (with_calls_as_text(message).text for message in neighbours)))
        merged.append(Message.of("assistant" if is_assistant else "user", text or " "))
    return merged


def with_tools_described(messages: Sequence[Message], tools: Sequence[Json]) -> list[Message]:
    """For a template that knows nothing of tools."""
    text = "\n".join([TOOL_INSTRUCTION, *map(json.dumps, tools)])
    if messages[0].role == "system":
        return [Message.of("system", f"{messages[0].text}\n\n{text}"), *messages[1:]]
    return [Message.of("system", text), *messages]


def with_roles_as_the_user(
    messages: Sequence[Message], roles: Collection[str], keeps_results: bool = False
) -> list[Message]:
    """Each run of messages in these roles becomes the user's. Opening instructions are the system's.

    With `keeps_results`, a tool's messages stay as they are after a message with calls.
    """
    converted: list[Message] = []
    if messages and messages[0].role in ("system", "developer") and messages[0].role in roles:
        converted, messages = [replace(messages[0], role="system")], messages[1:]
    for is_lost, neighbours in groupby(messages, lambda message: message.role in roles):
        run = list(neighbours)
        if is_lost and keeps_results and converted and converted[-1].calls:
            is_lost = any(message.role != "tool" for message in run)
        converted += [Message.of("user", "\n".join(message.text for message in run))] if is_lost else run
    return converted
