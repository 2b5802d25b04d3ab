"""Gemma 4's calls: `<|tool_call>call:f{x:<|"|>text<|"|>}<tool_call|>`. Nothing in them is escaped."""

import json
import re

from megarl.chat.formats.patterns import CallPattern, QuotedArguments
from megarl.chat.formats.values import ParsedCalls, named_call

CALL_TOKEN = "<|tool_call>"
OPENING = re.compile(r"<\|tool_call>")
_NAME = re.compile(r"call:([\w.-]+)(?=\{)")
# A string may hold the quote token. It ends only where a comma, a colon or a closing bracket follows one.
_TOKEN = re.compile(
    r'<\|"\|>(?P<string>.*?)<\|"\|>(?=\s*[,:}\]])|(?P<key>[^\s{}\[\],:<][^{}\[\],:<]*)(?=:)|[^<]', re.DOTALL
)
_CLOSING = "<tool_call|>"
PATTERNS = (CallPattern("call:NAME", r"<tool_call\|>", QuotedArguments('<|"|>')),)


def read(text: str, start: int) -> ParsedCalls | None:
    if not (name := _NAME.match(text, start)):
        return None
    as_json, end = [], name.end()
    while token := _TOKEN.match(text, end):
        as_json.append(json.dumps(token[token.lastgroup]) if token.lastgroup else token[0])
        end = token.end()
    parsed = named_call(name[1], "".join(as_json), 0)
    is_closed = text.startswith(_CLOSING, end) or end == len(text)
    return ParsedCalls(parsed.calls, min(end + len(_CLOSING), len(text))) if parsed and is_closed else None
