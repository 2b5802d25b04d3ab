"""What the call formats share: reading JSON within text, and giving XML's arguments their types."""

import ast
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from megarl.chat.message import Json, ToolCall

_BETWEEN_VALUES = re.compile(r"[\s,;]*(?=[{\[])")
_TYPES = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object", type(None): "null"}
_MOST_REFERENCES = 16  # in a row, as a schema may refer to itself


@dataclass(frozen=True)
class Parsed:
    calls: Sequence[ToolCall]
    end: int  # where they end in the text


def json_at(text: str, start: int) -> tuple[Any, int] | None:
    """The value that begins at `start`, and where it ends."""
    with suppress(ValueError, RecursionError):
        return json.JSONDecoder(parse_constant=int).raw_decode(text, start)  # which refuses NaN
    return None


def json_calls(text: str, start: int) -> Parsed | None:
    """Objects with a `name` and their arguments, one after another or in arrays."""
    values: list[Any] = []
    while (gap := _BETWEEN_VALUES.match(text, start)) and (found := json_at(text, gap.end())):
        value, start = found
        values += value if isinstance(value, list) else [value]
    calls = [call for call in map(_as_call, values) if call]
    return Parsed(calls, start) if calls and len(calls) == len(values) else None


def named_call(name: str, text: str, start: int) -> Parsed | None:
    """A call whose arguments are the JSON object at `start`."""
    found = json_at(text, start)
    return Parsed([ToolCall(name, found[0])], found[1]) if found and isinstance(found[0], dict) else None


def typed_call(name: str, arguments: dict[str, str], tools: Sequence[Json]) -> ToolCall:
    """XML writes every value as text. The tool's schema says which are meant as something else."""
    functions = (tool.get("function", tool) for tool in tools)
    schema = next((each.get("parameters") for each in functions if each.get("name") == name), None)
    typed = {}
    for key, text in arguments.items():
        holders = (each.get("properties") for each in _alternatives(schema, schema))
        declared = [each[key] for each in holders if isinstance(each, dict) and key in each]
        kinds = {kind for one in declared for each in _alternatives(one, schema) for kind in _kinds(each)}
        typed[key] = _as_one_of(text, kinds)
    return ToolCall(name, typed)


def _as_call(value: Any) -> ToolCall | None:
    if not (isinstance(value, dict) and isinstance(value.get("name"), str)):
        return None
    arguments = value.get("arguments", value.get("parameters", {}))
    if isinstance(arguments, str) and (found := json_at(arguments.strip(), 0)):
        arguments = found[0] if found[1] == len(arguments.strip()) else None
    return ToolCall(value["name"], arguments) if isinstance(arguments, dict) else None


def _alternatives(schema: Any, root: Any) -> Iterator[Json]:
    """The schema, and those that it leads to by `$ref`, `anyOf`, `oneOf` and `allOf`."""
    pending, references = [schema], 0
    while pending:
        if not isinstance(schema := pending.pop(), dict):
            continue
        yield schema
        for name in ("anyOf", "oneOf", "allOf"):
            pending += schema[name] if isinstance(schema.get(name), list) else []
        if isinstance(path := schema.get("$ref"), str) and (references := references + 1) <= _MOST_REFERENCES:
            target = root
            for step in path.split("/")[1:]:
                target = target.get(step) if isinstance(target, dict) else None
            pending.append(target)


def _kinds(schema: Json) -> list[str]:
    named = schema.get("type")
    listed = schema["enum"] if isinstance(schema.get("enum"), list) else []
    kinds = [*(named if isinstance(named, list) else [named]), *(_TYPES.get(type(each)) for each in listed)]
    return [kind for kind in kinds if isinstance(kind, str)] + ["object"] * ("properties" in schema)


def _as_one_of(text: str, kinds: set[str]) -> Any:
    """Templates write JSON, or Python's `True` and `None`. A value that fits no other type stays text."""
    allowed = kinds | ({"integer"} if "number" in kinds else set())
    for parse in (json.loads, ast.literal_eval) if kinds - {"string"} else ():
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = json.loads(json.dumps(parse(text.strip()), allow_nan=False))
            if _TYPES.get(type(value)) in allowed:
                return value
    return text
