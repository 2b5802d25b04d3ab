"""Helpers for the call formats: parsing JSON inside text, and converting XML arguments to their types."""

import ast
import json
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

from megarl.chat.message import Json, ToolCall

CLOSING_TAG = re.compile(r"\s*(?:</tool_call>|\Z)")
_BETWEEN_VALUES = re.compile(r"[\s,;]*(?=[{\[])")
JSON_TYPES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}


@dataclass(frozen=True)
class ParsedCalls:
    """Tool calls that were parsed from a text."""

    calls: Sequence[ToolCall]
    end: int  # where they end in the text
    is_typed: bool = True  # False if every argument is still text, as in XML


def json_at(text: str, start: int) -> tuple[Any, int] | None:
    """The JSON value that starts at `start`, with its end offset, or None if it is malformed."""
    with suppress(ValueError, RecursionError):
        return json.JSONDecoder(parse_constant=_finite, parse_float=_finite).raw_decode(text, start)
    return None


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} cannot be written as JSON again")
    return number


def json_calls(text: str, start: int) -> ParsedCalls | None:
    """Parses objects with a `name` and arguments, which follow each other or are in arrays."""
    values: list[Any] = []
    while (gap := _BETWEEN_VALUES.match(text, start)) and (decoded := json_at(text, gap.end())):
        value, start = decoded
        values += value if isinstance(value, list) else [value]
    calls = [call for call in map(_as_call, values) if call]
    return ParsedCalls(calls, start) if calls and len(calls) == len(values) else None


def named_call(name: str, text: str, start: int) -> ParsedCalls | None:
    """Parses the JSON object at `start` as the arguments of a call of `name`."""
    arguments, end = json_at(text, start) or (None, start)
    return ParsedCalls([ToolCall(name, arguments)], end) if isinstance(arguments, dict) else None


def xml_calls(
    text: str,
    start: int,
    function: re.Pattern[str],
    parameter: re.Pattern[str],
    function_end: re.Pattern[str],
    closing: re.Pattern[str],
) -> ParsedCalls | None:
    """Parses consecutive calls in XML. `function` captures a name, and `parameter` a name and a value."""
    calls, end = [], start
    while opened := function.match(text, end):
        arguments, end = xml_arguments(text, opened.end(), parameter)
        if not (ended := function_end.match(text, end)):
            return None
        calls.append(ToolCall(opened[1], arguments))
        end = ended.end()
    closed = closing.match(text, end)
    return ParsedCalls(calls, closed.end(), is_typed=False) if calls and closed else None


def xml_arguments(text: str, start: int, parameter: re.Pattern[str]) -> tuple[Json, int]:
    """Consecutive arguments as text, and their end. A tag inside a JSON value does not end that value."""
    arguments = {}
    while given := parameter.match(text, start):
        begin = given.start(2)
        if given[2].startswith(("[", "{")) and (value := json_at(text, begin)) and value[1] > given.end(2):
            blanked = parameter.match(text[:begin].ljust(value[1], "_") + text[value[1] :], start)
            given = blanked if blanked and blanked.end(2) == value[1] else given
        arguments[given[1]], start = text[begin : given.end(2)], given.end()
    return arguments, start


def typed_call(call: ToolCall, tools: Sequence[Json]) -> ToolCall:
    """Converts XML arguments, which are all text, to the types in the tool's schema."""
    functions = (tool.get("function", tool) for tool in tools)
    schema = next((tool.get("parameters") for tool in functions if tool.get("name") == call.name), None)
    objects = list(_alternatives(schema, schema))
    properties = [option.get("properties") for option in objects]
    typed = {}
    for key, text in call.arguments.items():
        declared = [fields[key] for fields in properties if isinstance(fields, dict) and key in fields]
        declared = declared or [option.get("additionalProperties") for option in objects]
        options = [option for field in declared for option in _alternatives(field, schema)]
        typed[key] = _parse_as(text, {kind for option in options for kind in _json_types(option)})
    return ToolCall(call.name, typed)


def referenced(reference: str, root: Any) -> Any:
    """The part of the schema `root` that a `$ref` points to, or None if it points elsewhere."""
    document, _, pointer = reference.partition("#")
    anchor, *steps = unquote(pointer).split("/")
    part = root if not anchor and document in ("", root.get("$id")) else None
    for step in steps:
        children = {str(index): each for index, each in enumerate(part)} if isinstance(part, list) else part
        part = (
            children.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(children, dict) else None
        )
    return part


def _as_call(value: Any) -> ToolCall | None:
    if not (isinstance(value, dict) and isinstance(value.get("name"), str)):
        return None
    arguments = value.get("arguments", value.get("parameters", {}))
    if isinstance(arguments, str) and (decoded := json_at(arguments.strip(), 0)):
        arguments = decoded[0] if decoded[1] == len(arguments.strip()) else None
    return ToolCall(value["name"], arguments) if isinstance(arguments, dict) else None


def _alternatives(schema: Any, root: Any) -> Iterator[Json]:
    """The schema, and those that it leads to by `$ref`, `anyOf`, `oneOf` and `allOf`."""
    pending, followed = [schema], set()  # a schema may refer to itself
    while pending:
        if not isinstance(schema := pending.pop(), dict):
            continue
        yield schema
        for name in ("anyOf", "oneOf", "allOf"):
            pending += schema[name] if isinstance(schema.get(name), list) else []
        if isinstance(reference := schema.get("$ref"), str) and reference not in followed:
            followed.add(reference)
            pending.append(referenced(reference, root))


def _json_types(schema: Json) -> list[str]:
    named = schema.get("type")
    listed = schema["enum"] if isinstance(schema.get("enum"), list) else []
    listed = [*listed, schema["const"]] if "const" in schema else listed
    kinds = [
        *(named if isinstance(named, list) else [named]),
        *(JSON_TYPES.get(type(item)) for item in listed),
    ]
    if "properties" in schema:
        kinds.append("object")
    return [kind for kind in kinds if isinstance(kind, str)]


def _parse_as(text: str, kinds: set[str]) -> Any:
    """Templates write JSON, or Python's `True` and `None`. A value that fits no other type stays text."""
    allowed = (kinds - {"string"}) | ({"integer"} if "number" in kinds else set())
    for parse in (json.loads, ast.literal_eval) if allowed else ():
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = json.loads(json.dumps(parse(text.strip()), allow_nan=False))
            if JSON_TYPES.get(type(value)) in allowed:
                return value
    return text
