"""The XML of Qwen3.5 and Qwen3-Coder: `<tool_call><function=f><parameter=x>1</parameter></function>`."""

import re
from collections.abc import Sequence

from megarl.chat.formats.values import ParsedCalls, typed_call
from megarl.chat.message import Json

OPENING = re.compile("<tool_call>")
_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>")
# A value may hold any tag. It ends only where the next parameter or the end of the call follows.
_PARAMETER = re.compile(
    r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>"
    r"(?=\s*(?:<parameter=|(?:</function>\s*)?(?:</tool_call>|<function=|\Z)))",
    re.DOTALL,
)
_FUNCTION_END = re.compile(r"\s*(?:</function>)?")
_CLOSING = re.compile(r"\s*(?:</tool_call>|\Z)")


def read(text: str, opening: re.Match[str], tools: Sequence[Json]) -> ParsedCalls | None:
    calls, end = [], opening.end()
    while function := _FUNCTION.match(text, end):
        arguments, end = {}, function.end()
        while parameter := _PARAMETER.match(text, end):
            arguments[parameter[1]], end = parameter[2], parameter.end()
        calls.append(typed_call(function[1], arguments, tools))
        end = function_end.end() if (function_end := _FUNCTION_END.match(text, end)) else end
    closing = _CLOSING.match(text, end)
    return ParsedCalls(calls, closing.end()) if calls and closing else None
