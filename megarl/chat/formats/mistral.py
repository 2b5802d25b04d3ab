"""Mistral's calls: `[TOOL_CALLS]f[ARGS]{...}`, or in older models a JSON array after `[TOOL_CALLS]`."""

import re
from dataclasses import replace

from megarl.chat.formats.patterns import CallPattern, json_call
from megarl.chat.formats.values import ParsedCalls, json_calls, named_call

OPENING = re.compile(r"\[TOOL_CALLS\]")
_NAME = re.compile(r"\s*([\w.-]+)(?:\[CALL_ID\]\w*)?\[ARGS\]\s*")
PATTERNS = (
    CallPattern(r"NAME(\[CALL_ID\][a-zA-Z0-9]{9})?\[ARGS\]"),
    replace(json_call(r" ?\[", ",", r"\]"), tail=r'(, ?"id": ?"[a-zA-Z0-9]{9}")?\}'),
)


def read(text: str, start: int) -> ParsedCalls | None:
    name = _NAME.match(text, start)
    return named_call(name[1], text, name.end()) if name else json_calls(text, start)
