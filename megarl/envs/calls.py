"""Reads the tool calls in a reply, in the formats that chat templates write."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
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
_OPENING = re.compile(
    rf"<tool_call>|\[TOOL_CALLS\]|<\|python_tag\|>|<{_BAR}tool▁calls?▁begin{_BAR}>"
    r"|(?:<\|channel\|>\w+)? ?to=functions\."
)
# Without a marker, JSON is a call only if it ends the reply and has a name and arguments.
_BARE = re.compile(r'(?:\[\s*)?\{\s*"')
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
        parts = [part for text in tagged for part in re.split(r"(?<=</function>)\s*(?=<function=)", text)]
        return [call for part in parts for call in _from_xml(part, tools) or _all_json(part) or [None]]
    for pattern in _NAMED:
        if openings := list(pattern.finditer(spoken)):
            return [_named_call(opening[1], _json_at(spoken, opening.end())[0]) for opening in openings]
    if _MARKED.search(spoken):
        return [call for part in _MARKED.split(spoken)[1:] for call in _leading_json(part)[0] or [None]]
    for opening in list(_BARE.finditer(spoken))[:20]:
        calls = _all_json(spoken[opening.start() :])
        if calls and all(
            isinstance(each, dict) and "name" in each and each.keys() & _ARGUMENTS for each in calls
        ):
            return calls
    is_meant = _BARE.match(spoken) and '"name"' in spoken and re.search('"(arguments|parameters)"', spoken)
    return [None] if is_meant and not _all_json(spoken) else []


def with_calls_parsed(messages: Sequence[dict[str, Any]], tools: Sequence[Any]) -> list[dict[str, Any]]:
    """As TRL gives them to a reward: reasoning and calls apart, and results with their tool's name."""
    parsed, unanswered = [], []
    for message in messages:
        if message["role"] == "assistant":
            message = _parsed_reply(message, tools)
            unanswered = [call["function"]["name"] for call in message.get("tool_calls", ())]
        elif message["role"] == "tool" and unanswered:
            message = {"name": unanswered.pop(0)} | message
        parsed.append(message)
    return parsed


def _parsed_reply(message: dict[str, Any], tools: Sequence[Any]) -> dict[str, Any]:
    text = message["content"]
    spoken, calls = after_thinking(text), find_calls(text, tools) if tools else []
    parsed = message | {"content": spoken.strip()}
    if spoken != text:
        thought = text.rpartition("</think>")[0] or text.partition("<think>")[2]
        parsed["reasoning_content"] = thought.strip().removeprefix("<think>").strip()
    if calls and all(isinstance(call, dict) and "name" in call for call in calls):
        functions = [
            {"name": call["name"], "arguments": call.get("arguments", call.get("parameters", {}))}
            for call in calls
        ]
        parsed["content"] = before_calls(spoken).strip()
        parsed["tool_calls"] = [{"type": "function", "function": function} for function in functions]
    return parsed


def has_call_marker(reply: str) -> bool:
    return bool(_OPENING.search(reply))


def before_calls(reply: str) -> str:
    """The words before the first call, in a reply that has no reasoning and whose calls parse."""
    if opening := _OPENING.search(reply):
        return reply[: opening.start()]
    bare = (each.start() for each in _BARE.finditer(reply) if _all_json(reply[each.start() :]))
    return reply[: next(bare, len(reply))]


def _named_call(name: str, arguments: Any) -> Any:
    return None if arguments is None else {"name": name, "arguments": arguments}


def _from_xml(text: str, tools: Sequence[Any]) -> list[Any]:
    """Nothing, unless all of the text is one well-formed call."""
    from transformers.utils.chat_parsing import parse_response

    closed = text + "</tool_call>"
    for name, argument in _XML:
        unread = re.sub(argument, "", re.sub(name, "", closed), flags=re.DOTALL)
        if re.match(name, closed) and re.fullmatch(r"\s*(</function>\s*)?</tool_call>", unread):
            call = {
                "open_pattern": name,
                "close": "</tool_call>",
                "content": "xml-inline",
                "content_args": {"tag_pattern": argument},
                "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
            }
            template = {"start_anchor": "<tool_call>", "fields": {"tool_calls": call | {"repeats": True}}}
            with suppress(RecursionError, TypeError, AttributeError):  # the last two, from a faulty schema
                parsed = parse_response(closed, template, prefix="", tools=list(tools))
                return [parsed["tool_calls"][0]["function"]]
    return []


def _json_at(text: str, start: int) -> tuple[Any, int]:
    try:
        return json.JSONDecoder().raw_decode(text, start)
    except (ValueError, RecursionError):
        return None, start


def _leading_json(text: str) -> tuple[list[Any], str]:
    """The values with which the text begins, lists flattened, and the rest of it."""
    values: list[Any] = []
    while (text := text.lstrip(" ,;\t\r\n")).startswith(("{", "[")):
        value, end = _json_at(text, 0)
        if not end:
            break
        values, text = values + (value if isinstance(value, list) else [value]), text[end:]
    return values, text


def _all_json(text: str) -> list[Any]:
    values, rest = _leading_json(text)
    return [] if rest else values
