"""Llama's JSON after `<|python_tag|>`. `calls.py` reads the same JSON where it has no marker."""

import re
from collections.abc import Sequence

from megarl.chat.formats.values import ParsedCalls, json_calls
from megarl.chat.message import Json

OPENING = re.compile(r"<\|python_tag\|>")


def read(text: str, opening: re.Match[str], tools: Sequence[Json]) -> ParsedCalls | None:
    return json_calls(text, opening.end())
