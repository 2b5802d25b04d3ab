"""gpt-oss's harmony format, in which reasoning, calls and the answer are messages in separate channels."""

import re

from megarl.chat.formats.values import ParsedCalls, named_call

OPENING = re.compile(r"(?:<\|channel\|>\w+)? ?to=functions\.")
_NAME = re.compile(r"([\w.-]+).{0,80}?<\|message\|>\s*")
_BETWEEN = r"(?:<\|end\|>|<\|start\|>assistant)"  # messages
_ANALYSIS = re.compile(
    rf"\s*<\|channel\|>analysis<\|message\|>(.*?)(?:{_BETWEEN}+|(?=<\|channel\|>final<)|\Z)", re.DOTALL
)
_HEADER = r"<\|channel\|>\w+(?: ?<\|constrain\|>\w+)?<\|message\|>"
_FRAMING = re.compile(f"(?:{_HEADER}|{_BETWEEN})+")
_CUT_HEADER = re.compile(r"<\|channel\|>\w*")


def is_framed(text: str) -> bool:
    return text.lstrip().startswith(("<|channel|>", "to=functions."))


def split_analysis(text: str) -> tuple[str, str]:
    """The reasoning of the leading analysis messages, and the rest, still framed if it has a call."""
    thoughts, end = [], 0
    while analysis := _ANALYSIS.match(text, end):
        thoughts.append(analysis[1])
        end = analysis.end()
    rest = "" if _CUT_HEADER.fullmatch(text, end) else text[end:]
    return unframed("\n\n".join(thoughts)), rest if OPENING.search(rest) else unframed(rest)


def unframed(text: str) -> str:
    """The messages' contents as paragraphs. The chat template rejects a text that has their headers."""
    return "\n\n".join(filter(None, _FRAMING.split(text)))


def read(text: str, start: int) -> ParsedCalls | None:
    name = _NAME.match(text, start)
    return named_call(name[1], text, name.end()) if name else None
