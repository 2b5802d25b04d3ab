"""JSON between tags, as Hermes, Qwen2.5 and Qwen3 write it: `<tool_call>{"name": ...}</tool_call>`."""

import re

from megarl.chat.formats.values import ParsedCalls, json_calls

OPENING = re.compile("<tool_call>")
_CLOSING = re.compile(r"\s*(?:</tool_call>|\Z)")


def read(text: str, start: int) -> ParsedCalls | None:
    parsed = json_calls(text, start)
    closing = parsed and _CLOSING.match(text, parsed.end)
    return ParsedCalls(parsed.calls, closing.end()) if parsed and closing else None
