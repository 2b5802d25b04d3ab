"""Parses messages and tool schemas in the dialects of data sets: OpenAI's, Anthropic's and ShareGPT's.

Each field is parsed, kept in `Message.template_fields`, or rejected by name. Only API metadata is ignored.
"""

import ast
import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from megarl.chat.message import Content, ImageSource, Json, Message, Part, Reasoning, Text, ToolCall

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
_OTHER_MEDIA = re.compile("video|audio", re.IGNORECASE)
# The fields that may hold an image, in a part or in a data set's struct. The first that is set counts.
_IMAGE_FIELDS = ("bytes", "image", "image_url", "url", "path", "base64", "source", "data")
_IMAGE_METADATA = ("media_type", "mimeType", "detail")
_SIZE_FIELDS = ("min_pixels", "max_pixels", "resized_height", "resized_width")  # of qwen-vl-utils
IMAGE_TYPES = ("image", "image_url", "input_image")
MEDIA_FIELD = re.compile("(image|video|audio)(_url|_path)?s?", re.IGNORECASE)
_SCHEMAS_AS_TEXT = re.compile(r"""[\s\[]*\{\s*["'](type|name|function|description)["']""")
API_METADATA = {
    *("type", "index", "cache_control", "prompt_cache_breakpoint", "signature", "annotations", "citations"),
    *("caller", "logprobs", "parsed", "parsed_arguments", "parsed_output"),
}
"""Fields that the vendors' APIs and clients add, and that change nothing that a model reads."""


class Unreadable(ValueError):
    """A message or a tool schema that is malformed, or that megarl does not understand."""

    def __init__(self, message: str, field: str = "", is_malformed: bool = False) -> None:
        """`field` is the field at fault in a part, which is either malformed or not supported."""
        super().__init__(message)
        self.field, self.is_malformed = field, is_malformed


PART_READERS: dict[str, Callable[[Json], Content]] = {
    **dict.fromkeys(("text", "input_text", "output_text"), lambda part: Text(_only_text(part, "text"))),
    **dict.fromkeys(IMAGE_TYPES, lambda part: ImageSource(image_value(part))),
}
"""The parser for each `type` of content, in rows, in environments' messages and in agents' requests."""


def read_messages(value: Any, any_role: bool = False) -> list[Message]:
    """Parses a list of messages. Anthropic's tool results inside a user message become separate messages."""
    if not (isinstance(value, list | tuple) and all(isinstance(raw, Mapping) for raw in value)):
        raise Unreadable(f"it must be text, or a list of messages with role and content, not {value!s:.60}")
    return [message for raw in value for message in _read_message(raw, any_role)]


def read_part(kind: str, part: Json) -> Content:
    if kind in PART_READERS:
        return PART_READERS[kind](part)
    if media := _OTHER_MEDIA.search(kind):
        problem = f"it holds a part of the type {media[0]}, but megarl trains only on text and images"
        raise Unreadable(problem, "type")
    raise Unreadable(f"it holds a part of the type {kind[:60]!r}, which megarl does not know", "type")


def is_image_part(value: Any) -> bool:
    """Tells an API's image part from other data of the type `image`, such as a search result."""
    if not (isinstance(value, Mapping) and value.get("type") in IMAGE_TYPES):
        return False
    fields = value.keys() - {*_IMAGE_METADATA, *API_METADATA}
    return bool(fields - {"url"}) and fields <= set(_IMAGE_FIELDS)


def image_value(given: Any) -> Any:
    """Unwraps an image from a part of any API, or from a data set's struct. None if it holds no image."""
    while isinstance(given, Mapping):
        if sizes := [name for name in _SIZE_FIELDS if given.get(name) is not None]:
            raise Unreadable(f"an image has its own {sizes[0]}; set sizes in data.image_kwargs", sizes[0])
        filled = {name: value for name, value in given.items() if not (name == "text" and value == "")}
        _refuse_other_fields(filled, "an image", *_IMAGE_FIELDS, *_IMAGE_METADATA)
        name = next((name for name in _IMAGE_FIELDS if given.get(name) is not None), "")
        given = given.get(name)
        if name in ("base64", "data") and isinstance(given, str) and not given.startswith("data:"):
            return f"data:;base64,{given}"
    return given


def take_tools(messages: list[Message]) -> tuple[list[Message], list[Json]]:
    """Extracts tool schemas that some data sets keep in a message, and drops an emptied system message."""
    kept, tools = [], []
    for message in messages:
        held = {name: read_tools(message.template_fields.get(name), name) for name in _TOOL_FIELDS}
        if fields := [name for name in held if held[name] or message.template_fields.get(name) == "[]"]:
            tools += [tool for name in fields for tool in held[name]]
            others = {name: cell for name, cell in message.template_fields.items() if name not in fields}
            message = replace(message, template_fields=others)
        if not (fields and message == Message.of("system", "")):
            kept.append(message)
    return kept, tools


def read_tools(cell: Any, name: str) -> list[Json]:
    """Parses tool schemas into OpenAI's shape. A cell of other data, such as a list of names, gives none."""
    tools = parse_text(cell, name) if isinstance(cell, str) and _SCHEMAS_AS_TEXT.match(cell) else cell
    tools = _parse_if_json(tools)
    tools = list(map(_parse_if_json, tools if isinstance(tools, list) else [tools]))
    others = [tool for tool in tools if not _is_schema(tool)]
    if others and (len(others) < len(tools) or any(type(tool) is dict and "type" in tool for tool in others)):
        raise Unreadable(f"the tool {others[0]!s:.60} has no function schema, so no template can show it")
    return [] if others else list(map(_as_function, tools))


def parse_text(text: str, name: str) -> Any:
    """Parses JSON, or the Python literal that pandas writes. `name` is the field, for the error."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        try:
            return ast.literal_eval(text.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            raise Unreadable(f"{name!r} looks like JSON, but does not parse: {error}") from error


def _read_message(raw: Mapping[str, Any], any_role: bool) -> list[Message]:
    if len(raw) == 2 and raw.get("role") in ROLES and type(raw.get("content")) is str:  # the common case
        return [Message(raw["role"], (Text(raw["content"]),))]
    # Parquet gives every message the fields of all the others, as nulls.
    fields = {name: value for name, value in raw.items() if value is not None}
    is_sharegpt = "from" in fields and "role" not in fields
    speaker = fields.pop("from" if is_sharegpt else "role", None)
    content = fields.pop("value" if is_sharegpt else "content", None)
    if not isinstance(speaker, str):
        raise Unreadable(f"it must be text, or a list of messages with role and content, not {raw!s:.60}")
    label = speaker.strip().lower()
    role = _SPEAKERS.get(label, label)
    if role not in ROLES and not any_role:  # many templates would drop the message silently
        raise Unreadable(f"the role {label!r} is none of {', '.join(ROLES)}")
    if label == "function_call":
        fields["function_calls"], content = content, ""
    calls = [call for name in _CALL_FIELDS for call in _read_calls(fields.pop(name, None), name)]
    thoughts = list(dict.fromkeys(filter(None, (_pop_text(fields, name) for name in _REASONING_FIELDS))))
    if len(thoughts) > 1:
        raise Unreadable(f"a message has different reasoning in two of {', '.join(_REASONING_FIELDS)}")
    may_lack_content = calls or thoughts or not fields.keys().isdisjoint(_TOOL_FIELDS)
    parts, results = _read_content("" if content is None and may_lack_content else content)
    message = Message(
        role if role in ROLES else speaker,
        normalised([*map(Reasoning, thoughts), *parts, *calls]),
        name=_pop_text(fields, "name"),
        call_id=_pop_id(fields, "tool_call_id"),
        is_masked=_pop_mask(fields) and role == "assistant",
        is_prefix=bool(fields.pop("prefix", False)),
        call_opening=_pop_text(fields, "opens_call") or "",
        template_fields=_template_fields(fields),
    )
    if role != "assistant" and message.reasoning:
        raise Unreadable(f"a message in the role {role!r} has reasoning, which only the assistant's can have")
    if results and not (parts or calls or thoughts):  # the results take the message's place
        return [replace(each, name=message.name, template_fields=message.template_fields) for each in results]
    return [*results, message]


def _read_content(content: Any) -> tuple[list[Part], list[Message]]:
    """Returns the content's parts, and the tool results in it as messages."""
    if isinstance(content, str):
        return [Text(content)], []
    if not (isinstance(content, list) and all(isinstance(part, dict) for part in content)):
        raise Unreadable(f"a message's content must be text, not {content!s:.60}")
    parts, results = list[Part](), []
    for raw in content:
        part = {name: value for name, value in raw.items() if value is not None}
        kind = str(part.get("type", "text"))
        if kind == "tool_result":
            results.append(_read_result(part))
        elif kind == "tool_use":
            parts.append(_read_call(part, arguments_field="input"))
        else:
            parts.append(Reasoning(_only_text(part, kind)) if kind == "thinking" else read_part(kind, part))
    return parts, results


def _read_result(part: Json) -> Message:
    _refuse_other_fields(part, "a tool result", "tool_use_id", "content", "is_error")
    parts, nested = _read_content(part.get("content", ""))
    if nested:
        raise Unreadable("a tool result holds another tool result")
    return tool_result(parts, _pop_id(part, "tool_use_id"), bool(part.get("is_error")))


def tool_result(parts: Sequence[Part], call_id: str | None, is_error: bool) -> Message:
    return Message("tool", normalised([Text("Error: "), *parts] if is_error else parts), call_id=call_id)


def normalised(parts: Sequence[Part], separator: str = "") -> tuple[Part, ...]:
    """Orders parts as reasoning, content, calls, and joins adjacent text, so equal messages compare equal."""
    reasoning = "\n".join(part.text for part in parts if isinstance(part, Reasoning) and part.text)
    content: list[Part] = []
    for part in (part for part in parts if not isinstance(part, Reasoning | ToolCall)):
        if content and isinstance(last := content[-1], Text) and isinstance(part, Text):
            content[-1] = Text(last.text + separator + part.text)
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
    """Arguments in JSON text, as OpenAI has them, are parsed, or most templates would encode them again."""
    function = call.get("function", call)
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise Unreadable(f"a tool call has no name: {call!s:.60}")
    for holder in (call, function):
        _refuse_other_fields(holder, "a tool call", "id", "function", "name", arguments_field, "parameters")
    arguments = function.get(arguments_field) or function.get("parameters") or {}
    return ToolCall(function["name"], _parse_if_json(arguments), _pop_id(dict(call), "id") or "")


def _read_python_calls(text: str, name: str) -> list[ToolCall]:
    """Parses Python calls, one on each line, as in `weather(city="Oslo")`."""
    calls = []
    try:
        for statement in ast.parse(text.strip()).body:
            match statement:
                case ast.Expr(ast.Call(function, [], keywords)) if all(kwarg.arg for kwarg in keywords):
                    arguments = {kwarg.arg: ast.literal_eval(kwarg.value) for kwarg in keywords}
                    calls.append(ToolCall(ast.unparse(function), arguments))
                case _:
                    raise ValueError("expected a call with keyword arguments only")
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError) as error:
        raise Unreadable(f"{name!r} cannot be read as calls ({error}): {text:.60}") from error
    return calls


def _pop_text(fields: Json, name: str) -> str | None:
    if not isinstance(value := fields.pop(name, None), str | None):
        raise Unreadable(f"a message's {name!r} must be text, not {value!s:.60}")
    return value


def _pop_id(fields: Json, name: str) -> str | None:
    """Some data sets and environments number their calls."""
    return None if (value := fields.pop(name, None)) is None else str(value)


def _pop_mask(fields: Json) -> bool:
    marks = {name: fields.pop(name) for name in _MASK_FIELDS if name in fields}
    if invalid := [name for name, mark in marks.items() if mark not in (0, 1)]:
        raise Unreadable(f"a message's {invalid[0]} must be 0 or 1")
    return not all(marks.values())


def _template_fields(fields: Json) -> Json:
    """The fields left for the template. Empty ones are dropped, so no template has to read them."""
    remaining = {name: value for name, value in fields.items() if value not in ("", [], {})}
    for name in filter(MEDIA_FIELD.fullmatch, remaining):
        fix = "make an image a part of the content, or rename that field if the model is not to see it"
        raise Unreadable(f"a message comes with {name!r}, which the model would not see; {fix}")
    return remaining


def _only_text(part: Json, name: str) -> str:
    """The text in the field `name` of a part, which may have no other field."""
    if not isinstance(part.get(name), str):
        raise Unreadable(f"a message's content must be text, not {part!s:.60}", name, is_malformed=True)
    _refuse_other_fields(part, "a part", name)
    return str(part[name])


def _refuse_other_fields(holder: Json, what: str, *known: str) -> None:
    for name in sorted(holder.keys() - {*known, *API_METADATA}):
        if holder[name] is not None:
            raise Unreadable(f"{what} has the field {name[:60]!r}, which megarl does not know", name)


def _is_schema(tool: Any) -> bool:
    if not isinstance(tool, dict):
        return False
    is_described = "name" in tool and bool(tool.keys() & {"description", "parameters", "input_schema"})
    is_named = "name" in tool and tool.get("type") == "function"
    return is_described or is_named or isinstance(tool.get("function"), dict)


def _as_function(tool: Json) -> Json:
    if "function" in tool:
        return tool
    renamed = {"input_schema": "parameters"}
    function = {renamed.get(name, name): value for name, value in tool.items() if name not in API_METADATA}
    return {"type": "function", "function": function}


def _parse_if_json(value: Any) -> Any:
    with suppress(Unreadable):
        if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
            return parse_text(value, "")
    return value
