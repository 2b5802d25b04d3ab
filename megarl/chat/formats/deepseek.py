"""DeepSeek's calls: a name between special tokens, and then JSON, which V3 and R1 put in a code block."""

import re

from megarl.chat.formats.patterns import CallPattern
from megarl.chat.formats.values import ParsedCalls, named_call

_BAR = "\N{FULLWIDTH VERTICAL LINE}"
_SEPARATOR = f"<{_BAR}tool▁sep{_BAR}>"
OPENING = re.compile(rf"(?:<{_BAR}tool▁calls▁begin{_BAR}>\s*)?<{_BAR}tool▁call▁begin{_BAR}>")
_NAME = re.compile(rf"function{_SEPARATOR}([\w.-]+)\s*```json\s*|([\w.-]+){_SEPARATOR}\s*")
PATTERNS = (
    CallPattern(f"function{_SEPARATOR}NAME\n```json\n", f"\n```<{_BAR}tool▁call▁end{_BAR}>"),
    CallPattern(f"NAME{_SEPARATOR}", f"<{_BAR}tool▁call▁end{_BAR}>"),
)


def read(text: str, start: int) -> ParsedCalls | None:
    name = _NAME.match(text, start)
    return named_call(name[1] or name[2], text, name.end()) if name else None
