"""Parses a request's body and checks its fields. An invalid field raises an `ApiError` that names it."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeVar

from megarl.agents.apis.common import ApiError, ToolUse
from megarl.chat.dialects import API_METADATA, Unreadable, normalised, read_part
from megarl.chat.message import Content, Json, Message, Part, Reasoning, Text, ToolCall

T = TypeVar("T")

MAX_NESTING, MAX_ITEMS, _MAX_VALUES = 64, 10_000, 500_000
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_TOO_DEEP = f"the body is nested more than {MAX_NESTING} levels deep"
_MAX_STOPS, _MAX_STOP_LENGTH = 64, 256
_METADATA = {*API_METADATA, "id", "status", "phase", "provider_data", "provider_specific_fields"}
_KINDS = {str: "a string", int: "an integer", bool: "true or false", list: "an array", dict: "an object"}


def parse_body(raw: bytes) -> Json:
    # Once parsed, millions of empty objects would take thirty times their size in memory.
    if raw.count(b",") > _MAX_VALUES and _has_too_many_values(raw):
        raise ApiError(f"the body holds more than {_MAX_VALUES:,} values", status=413)
    try:
        body = json.loads(raw.decode())
    except RecursionError:
        raise ApiError(_TOO_DEEP) from None
    except ValueError as error:
        raise ApiError(f"the body is not JSON in UTF-8: {error}") from error
    if not isinstance(body, dict):
        raise ApiError("the body must be a JSON object")
    if not is_shallow(body):
        raise ApiError(_TOO_DEEP)
    return body


def _has_too_many_values(raw: bytes) -> bool:
    outside_strings, strings = _STRING.subn(b"", raw, count=2 * _MAX_VALUES)
    return strings == 2 * _MAX_VALUES or outside_strings.count(b",") > _MAX_VALUES


def is_shallow(value: Json) -> bool:
    level: list[Any] = [value]
    for _ in range(MAX_NESTING):
        children = (container.values() if type(container) is dict else container for container in level)
        if not (level := [item for items in children for item in items if type(item) in (dict, list)]):
            return True
    return False


def optional(holder: Json, name: str, kind: type[T], where: str = "") -> T | None:
    """`where` is the path to `holder`, such as `messages[2].`"""
    value = holder.get(name)
    if value is not None and type(value) is not kind:
        raise ApiError(f"{where}{name} must be {_KINDS[kind]}", where + name)
    return value


def required(holder: Json, name: str, kind: type[T], where: str = "") -> T:
    value = optional(holder, name, kind, where)
    if value is None:
        raise ApiError(f"{where}{name} is required", where + name)
    return value


def objects(holder: Json, name: str, where: str = "") -> list[tuple[Json, str]]:
    """The objects in the array `name`, each with its path."""
    items = optional(holder, name, list, where) or []
    if len(items) > MAX_ITEMS:
        raise ApiError(f"{where}{name} has more than {MAX_ITEMS:,} items", where + name)
    if any(type(item) is not dict for item in items):
        raise ApiError(f"{where}{name} must be an array of objects", where + name)
    return [(item, f"{where}{name}[{number}].") for number, item in enumerate(items)]


def unsupported(parameter: str, why: str = "") -> ApiError:
    because = f": {why}" if why else ""
    return ApiError(f"{parameter} is not supported here{because}", parameter, code="unsupported_parameter")


def check_names(body: Json, known: Collection[str], neutral: Mapping[str, Sequence[Any]]) -> None:
    """Rejects a parameter that is not `known`, unless it is null or has a `neutral` value, with no effect."""
    for name, value in body.items():
        if not (name in known or value is None or value in neutral.get(name, ())):
            accepted = " or ".join(map(json.dumps, neutral.get(name, ())))
            raise unsupported(name[:100], f"it can only be {accepted}" if accepted else "")


def check_fields(holder: Json, where: str, *known: str) -> None:
    """Rejects a field of a message or of a part that is not `known`, unless it is empty or metadata."""
    for name, value in holder.items():
        if value and name not in known and name not in _METADATA:
            raise unsupported(where + name[:100])


def present(holder: Json, *names: str) -> Json:
    return {name: holder[name] for name in names if holder.get(name) is not None}


def token_limit(body: Json, *names: str) -> int | None:
    limits = {name: required(body, name, int) for name in present(body, *names)}
    for name, limit in limits.items():
        if limit < 1:
            raise ApiError(f"{name} must be at least 1", name)
    return min(limits.values(), default=None)


def stop_strings(body: Json, name: str) -> list[str]:
    strings = [body[name]] if isinstance(body.get(name), str) else optional(body, name, list) or []
    # The bytes of an unfinished character decode to U+FFFD, so it would match inside other characters.
    are_valid = all(isinstance(s, str) and len(s) <= _MAX_STOP_LENGTH and "\ufffd" not in s for s in strings)
    if len(strings) > _MAX_STOPS or not are_valid:
        limits = f"at most {_MAX_STOPS} strings of at most {_MAX_STOP_LENGTH} characters"
        raise ApiError(f"{name} must be {limits}, without U+FFFD", name)
    return [string for string in strings if string]


def content_of(holder: Json, name: str, where: str = "") -> tuple[Part, ...]:
    """Parses a field that is a string, or an array of parts. Newlines join adjacent text."""
    if isinstance(text := holder.get(name), str):
        return (Text(text),)
    return normalised([content_part(part, path) for part, path in objects(holder, name, where)], "\n")


def content_part(part: Json, where: str) -> Content:
    kind = required(part, "type", str, where)
    given = {name: cell for name, cell in part.items() if name == "text" or (cell and name not in _METADATA)}
    try:
        return read_part("text" if kind in ("reasoning_text", "summary_text") else kind, given)
    except Unreadable as error:
        parameter = where + error.field[:100]
        if error.is_malformed:
            raise ApiError(f"{parameter}: {error}", parameter) from error
        raise unsupported(parameter, str(error)) from error


def role_of(message: Json, where: str, roles: Collection[str]) -> str:
    if (role := required(message, "role", str, where)) not in roles:
        raise ApiError(f"{where}role must be one of {', '.join(roles)}", f"{where}role")
    return role


def tool_call(call_id: str, function: Json, where: str) -> ToolCall:
    """Parses an object with `name` and `arguments`, which is JSON in a string."""
    arguments = function.get("arguments") or {}
    if isinstance(text := arguments, str):
        try:
            arguments = parse_body(text.encode(errors="backslashreplace"))
        except ApiError as refusal:
            raise ApiError(f"{where}arguments must hold a JSON object", f"{where}arguments") from refusal
    if not isinstance(arguments, dict):
        raise ApiError(f"{where}arguments must be a string", f"{where}arguments")
    return ToolCall(required(function, "name", str, where), arguments, call_id)


def arguments_text(call: ToolCall) -> str:
    return json.dumps(call.arguments, ensure_ascii=False)


def join_assistant_messages(messages: Sequence[Message]) -> list[Message]:
    """Joins adjacent assistant messages, which are parts of one turn."""
    joined: list[Message] = []
    for message in messages:
        if joined and joined[-1].role == message.role == "assistant":
            both = Message("assistant", joined.pop().parts + message.parts)
            parts: list[Part] = [Reasoning(both.reasoning), *both.content, *both.calls]
            message = Message("assistant", normalised(parts))
        joined.append(message)
    return joined


def tool_schema(function: Json, where: str, parameters: str = "parameters") -> Json:
    """Parses an object with `name`, `description` and the parameters' schema."""
    described = {
        "name": required(function, "name", str, where),
        "description": optional(function, "description", str, where) or "",
        "parameters": optional(function, parameters, dict, where) or {"type": "object", "properties": {}},
    }
    return {"type": "function", "function": described | present(function, "return")}


def tool_use(tools: Sequence[Json], choice: object, name: str | None, is_parallel: bool) -> ToolUse:
    if choice not in ("auto", "none", "required"):
        raise unsupported("tool_choice", "it can be automatic, none, required, or one function")
    names = [tool["function"]["name"] for tool in tools]
    if choice == "required" and (not names or (name is not None and name not in names)):
        raise ApiError("tool_choice requires a tool that is not among the tools", "tool_choice")
    return ToolUse(tools, choice != "none", choice == "required", name, is_parallel)


def response_schema(holder: Json, name: str, where: str = "", nested: str = "") -> Json | None:
    """Parses a response format. In Chat Completions, its schema is one level deeper, in `nested`."""
    given, where = optional(holder, name, dict, where) or {"type": "text"}, f"{where}{name}."
    match required(given, "type", str, where):
        case "text":
            return None
        case "json_object":
            return {"type": "object"}
        case "json_schema" if nested:
            return required(required(given, nested, dict, where), "schema", dict, f"{where}{nested}.")
        case "json_schema":
            return required(given, "schema", dict, where)
    raise unsupported(f"{where}type", "it can be text, json_object or json_schema")


def strict_names(functions: Sequence[tuple[Json, str]]) -> frozenset[str]:
    return frozenset(tool["name"] for tool, where in functions if optional(tool, "strict", bool, where))


def effort_variables(effort: str | None) -> Json:
    """The template variables for a reasoning effort. A template without such switches ignores them."""
    if effort is None:
        return {}
    return {"enable_thinking": False, "thinking": False} if effort == "none" else {"reasoning_effort": effort}
