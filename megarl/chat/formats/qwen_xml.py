"""The XML of Qwen3.5 and Qwen3-Coder: `<tool_call><function=f><parameter=x>1</parameter></function>`."""

import re

from megarl.chat.formats.patterns import GAP, CallPattern, XmlArguments
from megarl.chat.formats.values import CLOSING_TAG, ParsedCalls, xml_calls

OPENING = re.compile("<tool_call>")
_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>")
# A value may hold any tag. It ends only where the next parameter or the end of the call follows.
_PARAMETER = re.compile(
    r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>"
    r"(?=\s*(?:<parameter=|(?:</function>\s*)?(?:</tool_call>|<function=|\Z)))",
    re.DOTALL,
)
_FUNCTION_END = re.compile(r"\s*(?:</function>)?")
_ARGUMENTS = XmlArguments("\n<parameter=KEY>\n", "</parameter>", padding="\n")
PATTERNS = (CallPattern("\n<function=NAME>", "\n</function>", _ARGUMENTS, last=GAP + "</tool_call>"),)


def read(text: str, start: int) -> ParsedCalls | None:
    return xml_calls(text, start, _FUNCTION, _PARAMETER, _FUNCTION_END, CLOSING_TAG)
