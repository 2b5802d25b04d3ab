"""MiniMax-M2's XML: `<minimax:tool_call><invoke name="f"><parameter name="x">1</parameter></invoke>`."""

import re

from megarl.chat.formats.values import ParsedCalls
from megarl.chat.message import ToolCall

OPENING = re.compile("<minimax:tool_call>")
_FUNCTION = re.compile(r'\s*<invoke name="([^"\n]+)">')
# A value may hold any tag. It ends only where the next parameter or the end of the call follows.
_PARAMETER = re.compile(
    r'\s*<parameter name="([^"\n]+)">(.*?)</parameter>(?=\s*(?:<parameter name=|</invoke>))', re.DOTALL
)
_FUNCTION_END, _CLOSING = re.compile(r"\s*</invoke>"), re.compile(r"\s*(?:</minimax:tool_call>|\Z)")


def read(text: str, start: int) -> ParsedCalls | None:
    calls, end = [], start
    while function := _FUNCTION.match(text, end):
        arguments, end = {}, function.end()
        while parameter := _PARAMETER.match(text, end):
            arguments[parameter[1]], end = parameter[2], parameter.end()
        if not (function_end := _FUNCTION_END.match(text, end)):
            return None
        calls.append(ToolCall(function[1], arguments))
        end = function_end.end()
    closing = _CLOSING.match(text, end)
    return ParsedCalls(calls, closing.end(), is_typed=False) if calls and closing else None
