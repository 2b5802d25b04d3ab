"""Mistral's calls: `[TOOL_CALLS]f[ARGS]{...}`, or in older models a JSON array after `[TOOL_CALLS]`."""

import re

from megarl.chat.formats.values import ParsedCalls, json_calls, named_call

OPENING = re.compile(r"\[TOOL_CALLS\]")
_NAME = re.compile(r"\s*([\w.-]+)(?:\[CALL_ID\]\w*)?\[ARGS\]\s*")


def read(text: str, start: int) -> ParsedCalls | None:
    name = _NAME.match(text, start)
    return named_call(name[1], text, name.end()) if name else json_calls(text, start)
