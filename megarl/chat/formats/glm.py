"""GLM's XML: `<tool_call>f<arg_key>x</arg_key><arg_value>1</arg_value></tool_call>`."""

import re

from megarl.chat.formats.patterns import GAP, CallPattern, XmlArguments
from megarl.chat.formats.values import CLOSING_TAG, ParsedCalls, xml_arguments
from megarl.chat.message import ToolCall

OPENING = re.compile("<tool_call>")
_NAME = re.compile(r"\s*([\w.-]+)")
# A value may hold any tag. It ends only where the next key or the end of the call follows.
_ARGUMENT = re.compile(
    r"\s*<arg_key>([^<]*)</arg_key>\s*<arg_value>(.*?)</arg_value>(?=\s*(?:<arg_key>|</tool_call>|\Z))",
    re.DOTALL,
)
_ARGUMENTS = XmlArguments(f"{GAP}<arg_key>KEY</arg_key>{GAP}<arg_value>", "</arg_value>")
PATTERNS = (CallPattern("NAME", GAP + "</tool_call>", _ARGUMENTS),)


def read(text: str, start: int) -> ParsedCalls | None:
    if not (name := _NAME.match(text, start)):
        return None
    arguments, end = xml_arguments(text, name.end(), _ARGUMENT)
    closing = CLOSING_TAG.match(text, end)
    return ParsedCalls([ToolCall(name[1], arguments)], closing.end(), is_typed=False) if closing else None
