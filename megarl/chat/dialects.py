"""Reads messages and tool schemas as data sets have them: OpenAI's, Anthropic's and ShareGPT's shapes.

Each field is understood, or is kept in `Message.template_fields`, or is refused by name. None is dropped.
"""

import ast
import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from megarl.chat.message import Json, Message, Part, Reasoning, Text, ToolCall

ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
_SPEAKERS = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function_response"), "tool"),
}
_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_MASK_FIELDS = ("weight", "loss", "step_loss_mask", "train", "trainable")  # 0 or false masks the message
_CALL_FIELDS = ("tool_calls", "function_call", "function_calls")
_TOOL_FIELDS = ("tools", "functions")
_MEDIA = re.compile("image|video|audio", re.IGNORECASE)
_MEDIA_FIELD = re.compile("(image|video|audio)(_url|_path)?s?", re.IGNORECASE)
_OF_THE_TRANSPORT = {"type", "cache_control", "signature", "annotations", "citations", "index"}  # say nothing


class Unreadable(ValueError):
    """A message or a tool schema that is malformed, or that megarl does not understand."""


def _text_part(part: Json) -> Part:
    return Text(_only(part, "text"))


PART_READERS: dict[str, Callable[[Json], Part]] = {
    **dict.fromkeys(("text", "input_text", "output_text"), _text_part),
    "thinking": lambda part: Reasoning(_only(part, "thinking")),
    "tool_use": lambda part: _read_call(part, arguments_field="input"),
}
"""By a part's `type`, the function that reads it."""


def read_messages(value: Any, any_role: bool = False) -> list[Message]:
    """A tool result within a user's message, as Anthropic has it, becomes a message of its own."""
    if not (isinstance(value, list | tuple) and all(isinstance(each, Mapping) for each in value)):
        raise Unreadable(f"it must be text, or a list of messages with role and content, not {value!s:.60}")
    return [message for each in value for message in _read_message(each, any_role)]


def take_tools(messages: list[Message]) -> tuple[list[Message], list[Json]]:
    """Takes out the tool schemas that some data sets keep in a message, and any message that this empties."""
    kept, tools = [], []
    for message in messages:
        if fields := [name for name in _TOOL_FIELDS if name in message.template_fields]:
            tools += [tool for name in fields for tool in read_tools(message.template_fields[name])]
            others = {name: each for name, each in message.template_fields.items() if name not in fields}
            message = replace(message, template_fields=others)
        if not (fields and message == Message.of("system", "")):
            kept.append(message)
    return kept, tools


def read_tools(cell: Any) -> list[Json]:
    """In OpenAI's shape, which templates take. A cell of other data, such as a list of names, has none."""
    tools = _parsed_or_kept(cell)
    tools = list(map(_parsed_or_kept, tools if isinstance(tools, list) else [tools]))
    others = [tool for tool in tools if not _is_schema(tool)]
    if others and len(others) < len(tools):
        raise Unreadable(
            f"the tool {others[0]!s:.60} is no function with a schema, so no template can show it"
        )
    return [] if others else list(map(_as_function, tools))


def parse_text(text: str, name: str) -> Any:
    """JSON, or the Python literal that pandas writes."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        try:
            return ast.literal_eval(text.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            raise Unreadable(f"{name!r} looks like JSON, but does not parse: {error}") from error


def _read_message(given: Mapping[str, Any], any_role: bool) -> Iterator[Message]:
    if len(given) == 2 and given.get("role") in ROLES and type(given.get("content")) is str:  # as most are
        yield Message(given["role"], (Text(given["content"]),))
        return
    # Parquet gives every message the fields of all the others, as nulls.
    fields = {name: value for name, value in given.items() if value is not None}
    is_sharegpt = "from" in fields and "role" not in fields
    speaker, content = (
        fields.pop(name, None) for name in (("from", "value") if is_sharegpt else ("role", "content"))
    )
    if not isinstance(speaker, str):
        raise Unreadable(f"it must be text, or a list of messages with role and content, not {given!s:.60}")
    spoken = speaker.strip().lower()
    role = _SPEAKERS.get(spoken, spoken)
    if role not in ROLES and not any_role:  # many templates would leave the message out without a word
        raise Unreadable(f"the role {spoken!r} is none of {', '.join(ROLES)}")
    if spoken == "function_call":
        fields["function_calls"], content = content, ""
    calls = [call for name in _CALL_FIELDS for call in _read_calls(fields.pop(name, None), name)]
    thoughts = list(dict.fromkeys(filter(None, (_pop_text(fields, name) for name in _REASONING_FIELDS))))
    if len(thoughts) > 1:
        raise Unreadable(f"a message has different reasoning in two of {', '.join(_REASONING_FIELDS)}")
    may_lack_content = calls or thoughts or not fields.keys().isdisjoint(_TOOL_FIELDS)
    parts, results = _read_content("" if content is None and may_lack_content else content)
    yield from results
    if results and not (parts or calls or fields):
        return
    yield Message(
        role if role in ROLES else speaker,
        _in_order([*map(Reasoning, thoughts), *parts, *calls]),
        name=_pop_text(fields, "name"),
        call_id=_pop_text(fields, "tool_call_id"),
        is_masked=_pop_mask(fields) and role == "assistant",
        is_prefix=bool(fields.pop("prefix", False)),
        call_opening=_pop_text(fields, "opens_call") or "",
        template_fields=_remaining(fields),
    )


def _read_content(content: Any) -> tuple[list[Part], list[Message]]:
    """Its parts, and the tool results among them as messages."""
    if isinstance(content, str):
        return [Text(content)], []
    if not (isinstance(content, list) and all(isinstance(part, dict) for part in content)):
        raise Unreadable(f"a message's content must be text, not {content!s:.60}")
    parts, results = [], []
    for part in ({name: value for name, value in each.items() if value is not None} for each in content):
        kind = str(part.get("type", "text"))
        if kind == "tool_result":
            results.append(_read_result(part))
        elif kind in PART_READERS:
            parts.append(PART_READERS[kind](part))
        elif media := _MEDIA.search(kind):
            raise Unreadable(f"it holds a part of the type {media[0]}, but megarl trains on text only")
        else:
            raise Unreadable(f"it holds a part of the type {kind[:60]!r}, which megarl does not know")
    return parts, results


def _read_result(part: Json) -> Message:
    _refuse_other_fields(part, "a tool result", "tool_use_id", "content", "is_error")
    parts, _ = _read_content(part.get("content", ""))
    marked = [Text("Error: "), *parts] if part.get("is_error") else parts
    return Message("tool", _in_order(marked), call_id=_pop_text(part, "tool_use_id"))


def _in_order(parts: list[Part]) -> tuple[Part, ...]:
    """Reasoning, content and calls, with neighbouring text joined. So equal messages compare as equal."""
    reasoning = "\n".join(part.text for part in parts if isinstance(part, Reasoning) and part.text)
    content: list[Part] = []
    for part in (part for part in parts if not isinstance(part, Reasoning | ToolCall)):
        if content and isinstance(last := content[-1], Text) and isinstance(part, Text):
            content[-1] = Text(last.text + part.text)
        else:
            content.append(part)
    calls = [part for part in parts if isinstance(part, ToolCall)]
    return (*([Reasoning(reasoning)] if reasoning else []), *(content or [Text("")]), *calls)


def _read_calls(calls: Any, name: str) -> list[ToolCall]:
    if isinstance(calls, str) and re.match(r"\s*[\w.]+\(", calls):
        return _read_python_calls(calls, name)
    calls = parse_text(calls, name) if isinstance(calls, str) and calls else calls or []
    calls = [calls] if isinstance(calls, dict) else calls
    if not (isinstance(calls, list) and all(isinstance(call, dict) for call in calls)):
        raise Unreadable(f"{name!r} must be a list of calls, not {calls!s:.60}")
    return list(map(_read_call, calls))


def _read_call(call: Json, arguments_field: str = "arguments") -> ToolCall:
    """OpenAI's shape has the arguments as JSON text, which most templates would encode again."""
    function = call.get("function", call)
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise Unreadable(f"a tool call has no name: {call!s:.60}")
    for holder in (call, function):
        _refuse_other_fields(holder, "a tool call", "id", "function", "name", arguments_field, "parameters")
    arguments = function.get(arguments_field) or function.get("parameters") or {}
    return ToolCall(function["name"], _parsed_or_kept(arguments), str(call.get("id") or ""))


def _read_python_calls(text: str, name: str) -> list[ToolCall]:
    """One a line, as in `weather(city="Oslo")`."""
    calls = []
    try:
        for statement in ast.parse(text.strip()).body:
            match statement:
                case ast.Expr(ast.Call(function, [], keywords)) if all(each.arg for each in keywords):
                    arguments = {each.arg: ast.literal_eval(each.value) for each in keywords}
                    calls.append(ToolCall(ast.unparse(function), arguments))
                case _:
                    raise ValueError("it is no call with named arguments")
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError) as error:
        raise Unreadable(f"{name!r} cannot be read as calls ({error}): {text:.60}") from error
    return calls


def _pop_text(fields: Json, name: str) -> str | None:
    if not isinstance(value := fields.pop(name, None), str | None):
        raise Unreadable(f"a message's {name!r} must be text, not {value!s:.60}")
    return value


def _pop_mask(fields: Json) -> bool:
    marks = {name: fields.pop(name) for name in _MASK_FIELDS if name in fields}
    for name in (name for name, mark in marks.items() if mark not in (0, 1)):
        raise Unreadable(f"a message's {name} must be 0 or 1")
    return not all(marks.values())


def _remaining(fields: Json) -> Json:
    """An empty field says nothing, so no template needs to read it."""
    remaining = {name: value for name, value in fields.items() if value not in ("", [], {})}
    for name in filter(_MEDIA_FIELD.fullmatch, remaining):
        raise Unreadable(
            f"a message comes with {name!r}, but megarl trains on text only; "
            "rename that field if the model is not meant to see it"
        )
    return remaining


def _only(part: Json, name: str) -> str:
    """The text of a part that has nothing else."""
    if not isinstance(part.get(name), str):
        raise Unreadable(f"a message's content must be text, not {part!s:.60}")
    _refuse_other_fields(part, "a part", name)
    return str(part[name])


def _refuse_other_fields(holder: Json, what: str, *known: str) -> None:
    for name in sorted(holder.keys() - {*known, *_OF_THE_TRANSPORT}):
        if holder[name] is not None:
            raise Unreadable(f"{what} has the field {name[:60]!r}, which megarl does not know")


def _is_schema(tool: Any) -> bool:
    if not isinstance(tool, dict):
        return False
    is_described = "name" in tool and not tool.keys().isdisjoint(
        ["description", "parameters", "input_schema"]
    )
    return is_described or isinstance(tool.get("function"), dict)


def _as_function(tool: Json) -> Json:
    if "function" in tool:
        return tool
    renamed = {"input_schema": "parameters"}
    function = {renamed.get(name, name): each for name, each in tool.items() if name not in _OF_THE_TRANSPORT}
    return {"type": "function", "function": function}


def _parsed_or_kept(value: Any) -> Any:
    with suppress(Unreadable):
        if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
            return parse_text(value, "")
    return value
