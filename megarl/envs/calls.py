"""Reads the tool calls in a reply, in the formats that chat templates write."""

import json
import re
from collections.abc import Sequence
from typing import Any

from megarl.rewards.attempt import after_thinking

_TAGGED = re.compile(r"<tool_call>(.*?)(?:</tool_call>|\Z)", re.DOTALL)  # Qwen, Hermes and GLM
_BAR = "\N{FULLWIDTH VERTICAL LINE}"
# In these a name comes first, and JSON arguments follow.
_NAMED = [
    re.compile(r"\[TOOL_CALLS\]\s*([\w.-]+)(?:\[CALL_ID\]\w*)?\[ARGS\]\s*"),  # Mistral
    re.compile(
        rf"<{_BAR}tool▁call▁begin{_BAR}>function<{_BAR}tool▁sep{_BAR}>([\w.-]+)\s*```json\s*"
    ),  # DeepSeek
    re.compile(rf"<{_BAR}tool▁call▁begin{_BAR}>([\w.-]+)<{_BAR}tool▁sep{_BAR}>\s*"),  # DeepSeek-V3.1
    re.compile(r"to=functions\.([\w.-]+).{0,80}?<\|message\|>\s*"),  # gpt-oss
]
_MARKED = re.compile(r"(?:<\|python_tag\|>|\[TOOL_CALLS\])\s*")  # Llama and older Mistral
# Without a marker, JSON is a call only if it ends the reply and has a name and arguments.
_BARE = re.compile(r'(?:\[\s*)?\{\s*"(?:name|type|arguments|parameters)"')
_ARGUMENTS = {"arguments", "parameters"}
# The name and the arguments of Qwen3.5's and Qwen3-Coder's XML, and of GLM's.
_XML = [
    (r"^\s*<function=(?P<name>[^>\n]+)>", r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>"),
    (
        r"^\s*(?P<name>[\w.-]+)\s*(?=<arg_key>|</tool_call>)",
        r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>",
    ),
]


def find_calls(reply: str, tools: Sequence[Any] = ()) -> list[Any]:
    """The parsed calls; None for one that does not parse. `tools` give the types of XML's arguments."""
    spoken = after_thinking(reply).strip()
    if tagged := _TAGGED.findall(spoken):
        return [call for text in tagged for call in _as_list(_from_xml(text, tools) or _json_in(text))]
    for pattern in _NAMED:
        if openings := list(pattern.finditer(spoken)):
            arguments = [_json_at(spoken, opening.end())[0] for opening in openings]
            pairs = zip(openings, arguments, strict=True)
            return [
                None if given is None else {"name": opening[1], "arguments": given}
                for opening, given in pairs
            ]
    if marker := _MARKED.search(spoken):
        return _as_list(_json_at(spoken, marker.end())[0])
    for opening in list(_BARE.finditer(spoken))[:20]:
        calls = _as_list(_json_in(spoken[opening.start() :]))
        if all(isinstance(call, dict) and "name" in call and call.keys() & _ARGUMENTS for call in calls):
            return calls
    is_broken = _BARE.match(spoken) and re.search('"(arguments|parameters)"', spoken) and not _json_in(spoken)
    return [None] if is_broken else []


def _from_xml(text: str, tools: Sequence[Any]) -> Any:
    from transformers.utils.chat_parsing import parse_response

    closed = text + "</tool_call>"
    for name, argument in _XML:
        if re.match(name, closed):
            call = {
                "open_pattern": name,
                "close": "</tool_call>",
                "content": "xml-inline",
                "content_args": {"tag_pattern": argument},
                "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
            }
            template = {"start_anchor": "<tool_call>", "fields": {"tool_calls": call | {"repeats": True}}}
            return parse_response(closed, template, prefix="", tools=list(tools))["tool_calls"][0]["function"]
    return None


def _json_at(text: str, start: int) -> tuple[Any, int]:
    try:
        return json.JSONDecoder().raw_decode(text, start)
    except (ValueError, RecursionError):
        return None, start


def _json_in(text: str) -> Any:
    """If it is all of the text."""
    value, end = _json_at(text := text.strip(), 0)
    return value if end == len(text) else None


def _as_list(parsed: Any) -> list[Any]:
    return parsed if isinstance(parsed, list) and parsed else [parsed]
