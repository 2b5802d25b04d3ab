"""Reads a request's body and fields. Whatever is wrong with one is a `Refusal` that names it."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeVar

from megarl.agents.apis.common import Refusal, ToolUse
from megarl.chat.message import Json, Message, ToolCall

T = TypeVar("T")

MOST_NESTING, MOST_ITEMS, _MOST_VALUES = 64, 10_000, 500_000
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_TOO_DEEP = f"the body is nested more than {MOST_NESTING} levels deep"
_MOST_STOP_STRINGS, _LONGEST_STOP_STRING = 64, 256
_KINDS = {str: "a string", int: "an integer", bool: "true or false", list: "an array", dict: "an object"}


def parse_body(body: bytes) -> Json:
    # Parsed, millions of empty objects would take thirty times their bytes.
    if body.count(b",") > _MOST_VALUES and _has_too_many_values(body):
        raise Refusal(f"the body holds more than {_MOST_VALUES:,} values", status=413)
    try:
        request = json.loads(body.decode())
    except RecursionError:
        raise Refusal(_TOO_DEEP) from None
    except ValueError as error:
        raise Refusal(f"the body is not JSON in UTF-8: {error}") from error
    if not isinstance(request, dict):
        raise Refusal("the body must be a JSON object")
    if not is_shallow(request):
        raise Refusal(_TOO_DEEP)
    return request


def _has_too_many_values(body: bytes) -> bool:
    outside_strings, strings = _STRING.subn(b"", body, count=2 * _MOST_VALUES)
    return strings == 2 * _MOST_VALUES or outside_strings.count(b",") > _MOST_VALUES


def is_shallow(value: Json) -> bool:
    level: list[Any] = [value]
    for _ in range(MOST_NESTING):
        inside = (each.values() if type(each) is dict else each for each in level)
        if not (level := [item for items in inside for item in items if type(item) in (dict, list)]):
            return True
    return False


def optional(holder: Json, name: str, kind: type[T], where: str = "") -> T | None:
    """`where` is the path to `holder`, such as `messages[2].`"""
    value = holder.get(name)
    if value is not None and type(value) is not kind:
        raise Refusal(f"{where}{name} must be {_KINDS[kind]}", where + name)
    return value


def required(holder: Json, name: str, kind: type[T], where: str = "") -> T:
    value = optional(holder, name, kind, where)
    if value is None:
        raise Refusal(f"{where}{name} is required", where + name)
    return value


def objects(holder: Json, name: str, where: str = "") -> list[tuple[Json, str]]:
    """An array's, each with its path."""
    items = optional(holder, name, list, where) or []
    if len(items) > MOST_ITEMS:
        raise Refusal(f"{where}{name} has more than {MOST_ITEMS:,} items", where + name)
    if any(type(item) is not dict for item in items):
        raise Refusal(f"{where}{name} must be an array of objects", where + name)
    return [(item, f"{where}{name}[{number}].") for number, item in enumerate(items)]


def unsupported(parameter: str, why: str = "") -> Refusal:
    because = f": {why}" if why else ""
    return Refusal(f"{parameter} is not supported here{because}", parameter, code="unsupported_parameter")


def check_names(request: Json, known: Collection[str], neutral: Mapping[str, Sequence[Any]]) -> None:
    """Any other parameter must be null, or have one of its `neutral` values, which ask for nothing."""
    for name, value in request.items():
        if not (name in known or value is None or value in neutral.get(name, ())):
            accepted = " or ".join(map(json.dumps, neutral.get(name, ())))
            raise unsupported(name[:100], accepted and f"it can only be {accepted}")


def given(holder: Json, *names: str) -> Json:
    return {name: holder[name] for name in names if holder.get(name) is not None}


def token_limit(request: Json, *names: str) -> int | None:
    limits = {name: required(request, name, int) for name in given(request, *names)}
    for name, limit in limits.items():
        if limit < 1:
            raise Refusal(f"{name} must be at least 1", name)
    return min(limits.values(), default=None)


def stop_strings(request: Json, name: str) -> list[str]:
    strings = [request[name]] if isinstance(request.get(name), str) else optional(request, name, list) or []
    # The bytes of an unfinished character decode to U+FFFD, so it would match inside other characters.
    if len(strings) > _MOST_STOP_STRINGS or not all(
        isinstance(each, str) and len(each) <= _LONGEST_STOP_STRING and "\ufffd" not in each
        for each in strings
    ):
        raise Refusal(
            f"{name} must be at most {_MOST_STOP_STRINGS} strings "
            f"of at most {_LONGEST_STOP_STRING} characters, without U+FFFD",
            name,
        )
    return [string for string in strings if string]


def text_of(holder: Json, name: str, where: str = "") -> str:
    """A string, or an array of parts that are all text."""
    if isinstance(text := holder.get(name), str):
        return text
    return "\n".join(text_of_part(part, path) for part, path in objects(holder, name, where))


def text_of_part(part: Json, where: str) -> str:
    kind = required(part, "type", str, where)
    if kind not in ("text", "input_text", "output_text", "reasoning_text", "summary_text"):
        raise unsupported(f"{where}type", f"the model reads only text, not {kind[:100]}")
    return required(part, "text", str, where)


def role_of(message: Json, where: str, roles: Collection[str]) -> str:
    if (role := required(message, "role", str, where)) not in roles:
        raise Refusal(f"{where}role must be one of {', '.join(roles)}", f"{where}role")
    return role


def tool_call(call_id: str, function: Json, where: str) -> ToolCall:
    """From an object with `name` and `arguments`, which are JSON in a string."""
    arguments = function.get("arguments") or {}
    if isinstance(text := arguments, str):
        try:
            arguments = parse_body(text.encode(errors="backslashreplace"))
        except Refusal as refusal:
            raise Refusal(f"{where}arguments must hold a JSON object", f"{where}arguments") from refusal
    if not isinstance(arguments, dict):
        raise Refusal(f"{where}arguments must be a string", f"{where}arguments")
    return ToolCall(required(function, "name", str, where), arguments, call_id)


def join_assistant_messages(messages: Sequence[Message]) -> list[Message]:
    """Neighbours are the parts of one turn."""
    joined: list[Message] = []
    for message in messages:
        if joined and joined[-1].role == message.role == "assistant":
            both = Message("assistant", joined.pop().parts + message.parts)
            message = Message.of("assistant", both.text, both.reasoning, both.calls)
        joined.append(message)
    return joined


def tool_schema(function: Json, where: str, parameters: str = "parameters") -> Json:
    """From an object with `name`, `description` and the parameters' schema."""
    described = {
        "name": required(function, "name", str, where),
        "description": optional(function, "description", str, where) or "",
        "parameters": optional(function, parameters, dict, where) or {"type": "object", "properties": {}},
    }
    return {"type": "function", "function": described | given(function, "return")}


def tool_use(tools: Sequence[Json], choice: object, name: str | None, is_parallel: bool) -> ToolUse:
    if choice not in ("auto", "none", "required"):
        raise unsupported("tool_choice", "it can be automatic, none, required, or one function")
    names = [tool["function"]["name"] for tool in tools]
    if choice == "required" and (not names or (name is not None and name not in names)):
        raise Refusal("tool_choice requires a tool that is not among the tools", "tool_choice")
    return ToolUse(tools, choice != "none", choice == "required", name, is_parallel)


def effort_variables(effort: str | None) -> Json:
    """For the templates that have such switches."""
    if effort is None:
        return {}
    return {"enable_thinking": False, "thinking": False} if effort == "none" else {"reasoning_effort": effort}
