"""Reads the text that a model has sampled as a message: its reasoning, its words and its tool calls."""

from collections.abc import Sequence

from megarl.chat.calls import call_spans
from megarl.chat.message import Json, Message, ToolCall
from megarl.chat.reasoning import after_thinking, closes_reasoning, split_reasoning
from megarl.samples import MessageDict


def read_reply(text: str, starts_in_reasoning: bool, tools: Sequence[Json]) -> Message:
    """Without `tools`, or if any call is malformed, the calls stay in the text."""
    reasoning, spoken = split_reasoning(text, starts_in_reasoning)
    spans = call_spans(spoken, tools) if tools else []
    calls, offered = [call for span in spans for call in span.calls], {_name(tool) for tool in tools}
    is_data = any(not span.is_marked for span in spans) and any(call.name not in offered for call in calls)
    if not calls or is_data or not all(span.calls for span in spans):
        return Message.of("assistant", spoken, reasoning)
    return Message.of("assistant", spoken[: spans[0].start].strip(), reasoning, calls)


def find_calls(reply: str, tools: Sequence[Json] = ()) -> list[ToolCall | None]:
    """The calls after the reasoning, with None for each that is malformed."""
    found: list[ToolCall | None] = []
    for span in call_spans(after_thinking(reply), tools):
        found.extend(span.calls if span.calls else [None])
    return found


def with_replies_parsed(messages: Sequence[MessageDict], tools: Sequence[Json]) -> list[MessageDict]:
    """As TRL gives them to a reward: reasoning and calls apart, and results with their tool's name."""
    parsed, unanswered = [], []
    for message in messages:
        if message["role"] == "assistant":
            reply = read_reply(message["content"], closes_reasoning(message["content"]), tools)
            message = message | reply.with_text(reply.text.strip()).as_dict()
            unanswered = [call["function"]["name"] for call in message.get("tool_calls", ())]
        elif message["role"] == "tool" and unanswered:
            message = {"name": unanswered.pop(0)} | message
        parsed.append(message)
    return parsed


def _name(tool: Json) -> str:
    return str(tool.get("function", tool).get("name"))
