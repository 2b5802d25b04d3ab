"""Kimi K2's calls, whose id holds the name: `<|tool_call_begin|>functions.f:0`, and then JSON."""

import re

from megarl.chat.formats.patterns import CallPattern
from megarl.chat.formats.values import ParsedCalls, named_call

OPENING = re.compile(r"(?:<\|tool_calls_section_begin\|>\s*)?<\|tool_call_begin\|>")
_NAME = re.compile(r"\s*(?:functions\.)?([\w.-]+):\d+\s*<\|tool_call_argument_begin\|>\s*")
PATTERNS = (CallPattern(r"functions\.NAME:[0-9]{1,5}<\|tool_call_argument_begin\|>", r"<\|tool_call_end\|>"),)


def read(text: str, start: int) -> ParsedCalls | None:
    name = _NAME.match(text, start)
    return named_call(name[1], text, name.end()) if name else None
