"""Llama's JSON after `<|python_tag|>`. `calls.py` reads the same JSON where it has no marker."""

import re

from megarl.chat.formats.patterns import CallPattern
from megarl.chat.formats.values import json_calls

OPENING = re.compile(r"<\|python_tag\|>")
PATTERNS: tuple[CallPattern, ...] = ()  # the marker is optional, so a grammar treats a whole call as JSON
read = json_calls
