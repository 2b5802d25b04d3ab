"""The XML of Qwen3.5 and Qwen3-Coder: `<tool_call><function=f><parameter=x>1</parameter></function>`."""

import re

from megarl.chat.formats.values import CLOSING_TAG, ParsedCalls
from megarl.chat.message import ToolCall

OPENING = re.compile("<tool_call>")
_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>")
# A value may hold any tag. It ends only where the next parameter or the end of the call follows.
_PARAMETER = re.compile(
    r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>"
    r"(?=\s*(?:<parameter=|(?:</function>\s*)?(?:</tool_call>|<function=|\Z)))",
    re.DOTALL,
)
_FUNCTION_END = re.compile(r"\s*(?:</function>)?")


def read(text: str, start: int) -> ParsedCalls | None:
    calls, end = [], start
    while function := _FUNCTION.match(text, end):
        arguments, end = {}, function.end()
        while parameter := _PARAMETER.match(text, end):
            arguments[parameter[1]], end = parameter[2], parameter.end()
        calls.append(ToolCall(function[1], arguments))
        end = function_end.end() if (function_end := _FUNCTION_END.match(text, end)) else end
    closing = CLOSING_TAG.match(text, end)
    return ParsedCalls(calls, closing.end(), is_typed=False) if calls and closing else None
