"""MiniMax-M2's XML: `<minimax:tool_call><invoke name="f"><parameter name="x">1</parameter></invoke>`."""

import re

from megarl.chat.formats.patterns import GAP, CallPattern, XmlArguments
from megarl.chat.formats.values import ParsedCalls, xml_calls

OPENING = re.compile("<minimax:tool_call>")
_FUNCTION = re.compile(r'\s*<invoke name="([^"\n]+)">')
# A value may hold any tag. It ends only where the next parameter or the end of the call follows.
_PARAMETER = re.compile(
    r'\s*<parameter name="([^"\n]+)">(.*?)</parameter>(?=\s*(?:<parameter name=|</invoke>))', re.DOTALL
)
_FUNCTION_END, _CLOSING = re.compile(r"\s*</invoke>"), re.compile(r"\s*(?:</minimax:tool_call>|\Z)")
_ARGUMENTS = XmlArguments(GAP + '<parameter name="KEY">', "</parameter>")
PATTERNS = (
    CallPattern(
        GAP + '<invoke name="NAME">',
        GAP + "</invoke>",
        _ARGUMENTS,
        between="",
        last=GAP + "</minimax:tool_call>",
    ),
)


def read(text: str, start: int) -> ParsedCalls | None:
    return xml_calls(text, start, _FUNCTION, _PARAMETER, _FUNCTION_END, _CLOSING)
