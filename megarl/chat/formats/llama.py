"""Llama's JSON after `<|python_tag|>`. `calls.py` reads the same JSON where it has no marker."""

import re

from megarl.chat.formats.values import json_calls

OPENING = re.compile(r"<\|python_tag\|>")
read = json_calls
