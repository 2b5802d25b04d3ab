"""Llama's JSON after `<|python_tag|>`. `calls.py` reads the same JSON where it has no marker."""

import re

from megarl.chat.formats.values import ParsedCalls, json_calls

OPENING = re.compile(r"<\|python_tag\|>")


def read(text: str, start: int) -> ParsedCalls | None:
    return json_calls(text, start)
