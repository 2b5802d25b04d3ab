"""gpt-oss's harmony format, in which reasoning, calls and the answer are messages in separate channels."""

import re

from megarl.chat.formats.patterns import CallPattern
from megarl.chat.formats.values import ParsedCalls, named_call

OPENING = re.compile(r"(?:<\|channel\|>\w+)? ?to=functions\.")
_NAME = re.compile(r"([\w.-]+).{0,80}?<\|message\|>\s*")
_BETWEEN = r"(?:<\|end\|>|<\|start\|>assistant)"  # messages
_OTHER_RECIPIENT = r"(?:to=(?!functions\.)[\w.]+[^<]{0,20})?"  # a built-in tool, which is never offered
_ANALYSIS = re.compile(
    rf"\s*{_OTHER_RECIPIENT}<\|channel\|>analysis ?{_OTHER_RECIPIENT}(?:<\|constrain\|>\w+)?<\|message\|>"
    rf"(.*?)(?:{_BETWEEN}+|(?=<\|channel\|>final<)|\Z)",
    re.DOTALL,
)
_MESSAGE_END = re.compile(rf"{_BETWEEN}+|(?=<\|channel\|>analysis)|\Z")
_ADDRESSED = re.compile(
    r"(?:<\|channel\|>\w+)? ?(to=[\w.-]+)(?:<\|channel\|>\w+)?[^<]{0,20}(?:<\|constrain\|>\w+)?<\|message\|>"
)
_HEADER = r"<\|channel\|>\w+(?: ?<\|constrain\|>\w+)?<\|message\|>"
_FRAMING = re.compile(f"(?:{_HEADER}|{_BETWEEN})+")
_CUT_HEADER = re.compile(r"<\|channel\|>\w*")
_JSON = r" json| ?<\|constrain\|>json"
PATTERNS = (CallPattern(rf"NAME(<\|channel\|>commentary)?({_JSON})?<\|message\|>"),)
REASONING_OPEN, REASONING_CLOSE = "<|channel|>analysis<|message|>", "<|end|><|start|>assistant"
ANSWER_HEADER = r"<\|channel\|>final(?: ?<\|constrain\|>json)?<\|message\|>"


def is_framed(text: str) -> bool:
    return text.lstrip().startswith(("<|channel|>", "to=functions."))


def split_analysis(text: str) -> tuple[str, str]:
    """The reasoning of the analysis messages before any call, and the rest, still framed if it has a call."""
    thoughts, said, start = [], "", 0
    while start < len(text) and not _CUT_HEADER.fullmatch(text, start):
        if analysis := _ANALYSIS.match(text, start):
            thoughts.append(analysis[1])
            start = analysis.end()
            continue
        end = next(_MESSAGE_END.finditer(text, start + 1)).end()
        if OPENING.search(text, start, end):
            return unframed("\n\n".join(thoughts)), said + text[start:]
        said, start = said + text[start:end], end
    return unframed("\n\n".join(thoughts)), unframed(said)


def unframed(text: str) -> str:
    """The messages' contents as paragraphs. The chat template rejects a text that has their headers."""
    return "\n\n".join(filter(None, _FRAMING.split(_ADDRESSED.sub(r"<|end|>\1 ", text))))


def read(text: str, start: int) -> ParsedCalls | None:
    name = _NAME.match(text, start)
    return named_call(name[1], text, name.end()) if name else None
