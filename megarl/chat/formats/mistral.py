"""Mistral's calls: `[TOOL_CALLS]f[ARGS]{...}`, or in older models a JSON array after `[TOOL_CALLS]`."""

import re
from collections.abc import Sequence

from megarl.chat.formats.values import ParsedCalls, json_calls, named_call
from megarl.chat.message import Json

OPENING = re.compile(r"\[TOOL_CALLS\]")
_NAME = re.compile(r"\s*([\w.-]+)(?:\[CALL_ID\]\w*)?\[ARGS\]\s*")


def read(text: str, opening: re.Match[str], tools: Sequence[Json]) -> ParsedCalls | None:
    name = _NAME.match(text, opening.end())
    return named_call(name[1], text, name.end()) if name else json_calls(text, opening.end())
