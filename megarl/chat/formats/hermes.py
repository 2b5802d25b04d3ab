"""JSON between tags, as Hermes, Qwen2.5 and Qwen3 write it: `<tool_call>{"name": ...}</tool_call>`."""

import re

from megarl.chat.formats.patterns import GAP, json_call
from megarl.chat.formats.values import CLOSING_TAG, ParsedCalls, json_calls

OPENING = re.compile("<tool_call>")
PATTERNS = (json_call(last=GAP + "</tool_call>"),)


def read(text: str, start: int) -> ParsedCalls | None:
    parsed = json_calls(text, start)
    closing = parsed and CLOSING_TAG.match(text, parsed.end)
    return ParsedCalls(parsed.calls, closing.end()) if parsed and closing else None
