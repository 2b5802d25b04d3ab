"""Parses sampled text into a message: its reasoning, its visible text and its tool calls."""

from collections.abc import Sequence

from megarl.chat.calls import call_spans
from megarl.chat.formats import gemma, harmony
from megarl.chat.message import Json, Message, ToolCall
from megarl.chat.reasoning import THOUGHT_CHANNEL, after_thinking, closes_reasoning, split_reasoning, tags_in
from megarl.samples import MessageDict


def read_reply(text: str, starts_in_reasoning: bool, tools: Sequence[Json]) -> Message:
    """Without `tools`, or if any call is malformed, the calls stay in the text."""
    reasoning, visible = split_reasoning(text, starts_in_reasoning)
    spans = call_spans(visible, tools) if tools else []
    calls = [call for span in spans for call in span.calls]
    offered = {str(tool.get("function", tool).get("name")) for tool in tools}
    is_data = any(not span.is_marked for span in spans) and any(call.name not in offered for call in calls)
    if not calls or is_data or not all(span.calls for span in spans):
        return Message.of("assistant", harmony.unframed(visible), reasoning)
    before = harmony.unframed(visible[: spans[0].start])  # gpt-oss says it in a message of its own
    return Message.of("assistant", before.strip(), reasoning, calls)


def is_in_channels(text: str) -> bool:
    """Whether a reply is in gpt-oss's or Gemma 4's own notation, which no chat template takes as content."""
    return harmony.is_framed(text) or tags_in(text) is THOUGHT_CHANNEL or bool(gemma.OPENING.search(text))


def find_calls(reply: str, tools: Sequence[Json] = ()) -> list[ToolCall | None]:
    """The calls after the reasoning, with None for each that is malformed."""
    return [call for span in call_spans(after_thinking(reply), tools) for call in span.calls or (None,)]


def with_replies_parsed(messages: Sequence[MessageDict], tools: Sequence[Json]) -> list[MessageDict]:
    """The messages as TRL passes them to a reward: reasoning and calls parsed, and tool results named."""
    parsed, unanswered = [], []
    for message in messages:
        if message["role"] == "assistant" and isinstance(message["content"], str):
            reply = read_reply(message["content"], closes_reasoning(message["content"]), tools)
            message = message | reply.with_text(reply.text.strip()).as_dict()
            unanswered = [call["function"]["name"] for call in message.get("tool_calls", ())]
        elif message["role"] == "tool" and unanswered:
            message = {"name": unanswered.pop(0)} | message
        parsed.append(message)
    return parsed
