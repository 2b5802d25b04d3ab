"""Rewrites a conversation for a chat template that cannot take it as it is."""

import json
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from megarl.chat.dialects import normalised
from megarl.chat.message import Json, Message, Part, Text
from megarl.samples import MessageDict

TOOL_INSTRUCTION = (
    'You may call these tools by writing <tool_call>{"name": ..., "arguments": {...}}</tool_call>'
)
_WRAPPED_RESULT = re.compile(r"<tool_response>\n?(.*?)\n?</tool_response>", re.DOTALL)


@dataclass(frozen=True)
class CallForm:
    """The form in which a template expects the tool calls of earlier assistant messages."""

    arguments_as_text: bool = False
    without_content: bool = False  # the template renders calls only if the content is None
    name_in_id: bool = False  # the template renders a call's id, and not its name
    in_content: bool = False  # the template ignores calls, so they go into the message's text

    def as_dict(self, message: Message, text_as_part: bool) -> MessageDict:
        """The message as the template receives it. With `text_as_part`, no content is a plain string."""
        fields = message.as_dict()
        if text_as_part and isinstance(fields["content"], str):
            fields["content"] = [Text(fields["content"]).as_dict()]
        if "reasoning_content" in fields:  # each template reads one of these three, if any
            fields["thinking"] = fields["reasoning"] = fields["reasoning_content"]
        for call in fields.get("tool_calls", ()) if self.arguments_as_text else ():
            if not isinstance(arguments := call["function"]["arguments"], str):
                call["function"]["arguments"] = json.dumps(arguments, ensure_ascii=False)
        if self.without_content and "tool_calls" in fields:
            fields["content"] = None
        return fields


def with_calls_as_text(message: Message) -> Message:
    """Appends the calls to the message's text, in Hermes's format."""
    if not (calls := message.calls):
        return message
    functions = (json.dumps(call.as_dict()["function"], ensure_ascii=False) for call in calls)
    lines = [message.text, *(f"<tool_call>{function}</tool_call>" for function in functions)]
    return Message.of(message.role, "\n".join(filter(None, lines)))


def with_names_in_ids(messages: Sequence[Message]) -> list[Message]:
    """Gives calls and results Kimi's ids: `functions.NAME:N`, with N counted through the conversation."""
    renamed, new_ids, unanswered, count = [], dict[str | None, str](), list[str](), 0
    for message in messages:
        if calls := message.calls:
            named = [replace(call, id=f"functions.{call.name}:{n}") for n, call in enumerate(calls, count)]
            new_ids = {old.id: new.id for old, new in zip(calls, named, strict=True)}
            unanswered, count = [call.id for call in named], count + len(calls)
            message = Message.of(message.role, message.text, message.reasoning, named)
        elif message.role == "tool" and unanswered:
            next_id = unanswered.pop(0)
            message = replace(message, call_id=new_ids.get(message.call_id or None, next_id))
        renamed.append(message)
    return renamed


def with_prefixes_joined(messages: Sequence[Message]) -> list[Message]:
    """Joins each assistant prefix with the reply that continued it."""
    joined: list[Message] = []
    for message in messages:
        if joined and joined[-1].is_prefix and message.role == "assistant":
            prefix = joined.pop()
            message = message.with_text(prefix.text + message.text)
            message = replace(message, parts=(*prefix.images, *message.parts))
        joined.append(message)
    return joined


def with_results_unwrapped(messages: Sequence[Message]) -> list[Message]:
    """Strips the `<tool_response>` tags that some data sets have, for a template that adds them itself."""
    unwrapped: list[Message] = []
    for message in messages:
        is_wrapped = message.role == "tool" and message.text.lstrip().startswith("<tool_response>")
        if is_wrapped and not message.images and not _WRAPPED_RESULT.sub("", message.text).strip():
            unwrapped += map(message.with_text, _WRAPPED_RESULT.findall(message.text))
        else:
            unwrapped.append(message)
    return unwrapped


def with_text_as_reasoning(message: Message) -> Message:
    """Moves the text into the reasoning, for a template that has no place for text before a call."""
    if not (message.calls and message.text):
        return message
    return Message.of(message.role, "", f"{message.reasoning}\n{message.text}".lstrip("\n"), message.calls)


def strictly_alternating(messages: Sequence[Message]) -> list[Message]:
    """Merges messages so that user and assistant alternate, and none is empty. Other roles become user."""
    merged = [] if messages[0].role != "assistant" else [Message.of("user", " ")]
    for is_assistant, neighbours in groupby(messages, lambda message: message.role == "assistant"):
        role, plain = "assistant" if is_assistant else "user", map(with_calls_as_text, neighbours)
        filled = [message for message in plain if message.text or message.images]
        merged.append(_joined(role, filled, "\n\n") if filled else Message.of(role, " "))
    return merged


def with_tools_described(messages: Sequence[Message], tools: Sequence[Json]) -> list[Message]:
    """Describes the tools in the system message, for a template that has no support for tools."""
    text = "\n".join([TOOL_INSTRUCTION, *map(json.dumps, tools)])
    if messages[0].role == "system":
        return [_joined("system", [messages[0], Message.of("system", text)], "\n\n"), *messages[1:]]
    return [Message.of("system", text), *messages]


def with_roles_as_user(
    messages: Sequence[Message], roles: Collection[str], keeps_results: bool = False
) -> list[Message]:
    """Joins each run of messages in `roles` into one user message. Leading instructions become `system`.

    With `keeps_results`, tool messages that follow a message with calls are left as they are.
    """
    converted: list[Message] = []
    if messages and messages[0].role in ("system", "developer") and messages[0].role in roles:
        converted, messages = [replace(messages[0], role="system")], messages[1:]
    for converts, neighbours in groupby(messages, lambda message: message.role in roles):
        run = list(neighbours)
        if converts and keeps_results and converted and converted[-1].calls:
            converts = any(message.role != "tool" for message in run)
        converted += [_joined("user", run, "\n")] if converts else run
    return converted


def _joined(role: str, messages: Sequence[Message], separator: str) -> Message:
    """One message with the text and the images of all `messages`."""
    parts: list[Part] = []
    for number, message in enumerate(messages):
        parts += [Text(separator), *message.content] if number else message.content
    return Message(role, normalised(parts))
