"""gpt-oss's harmony format, in which reasoning, calls and the answer are messages in separate channels."""

import re

from megarl.chat.formats.values import ParsedCalls, named_call

OPENING = re.compile(r"(?:<\|channel\|>\w+)? ?to=functions\.")
_NAME = re.compile(r"([\w.-]+).{0,80}?<\|message\|>\s*")
ANALYSIS = re.compile(
    r"<\|channel\|>analysis<\|message\|>(.*?)(?:<\|end\|>(?:<\|start\|>assistant)?|\Z)", re.DOTALL
)
FINAL = "<|channel|>final<|message|>"
FRAMING = re.compile(r"<\|channel\|>\w+<\|message\|>|<\|end\|>(?:<\|start\|>assistant)?")


def read(text: str, start: int) -> ParsedCalls | None:
    name = _NAME.match(text, start)
    return named_call(name[1], text, name.end()) if name else None
