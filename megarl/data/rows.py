"""What a row means: its prompt, reference answer, id and tools, in the schemas that people have."""

import ast
import json
import mimetypes
import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from megarl.data.choosing import ANSWERS, COMPLETION, KEPT_AS_SPELLED, NESTED, Choice, KnownNames, is_empty
from megarl.data.config import DataConfig
from megarl.data.conversation import is_taught
from megarl.data.limits import BadRow
from megarl.samples import Message, Row

_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
_SET_BY_US = ("messages", "conversation", "tokenize", "add_generation_prompt", "continue_final_message")
_IDS = ("id", "ID", "uid", "unique_id", "task_id")
_MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']""")
_GSM8K_ENDING = re.compile(r"####\s*(\S+|[^\na-zA-Z]+?)\s*\Z")  # words would be a Markdown heading
_THOUSANDS = re.compile(r"[-+]?\$?\d{1,3}(,\d{3})+(\.\d+)?")
_MEDIA = re.compile("image|video|audio")
_MEDIA_COLUMN = re.compile("(image|video|audio)(_url|_path)?s?", re.IGNORECASE)
_MEDIA_MARK = re.compile(r"<(image|video|start_of_image|\|image_pad\||\|video_pad\|)>")
_PLACEHOLDER = re.compile(r"\{(\w+)\}")


@dataclass(frozen=True)
class Example:
    row: Row  # with its reference answer, if it has one, under `answer`
    messages: list[Message]
    source: str
    conversational: bool = True  # the file gave messages, not a string
    # Where `row` differs from the file, and None for other files' columns.
    as_written: Row = field(default_factory=dict)
    id: str = ""
    tools: list[Any] = field(default_factory=list)
    template_variables: dict[str, Any] = field(default_factory=dict)


NO_ROWS = (Example({}, [], "env"),)
"""What an environment without data is reset with."""


class RowReader:
    """For one file."""

    def __init__(self, config: DataConfig, names: KnownNames, choice: Choice, source: str) -> None:
        self._config, self._names, self._choice, self._source = config, names, choice, source

    def read(self, raw: Row, place: str) -> Example:
        """`place` says where the row stands, and is its id unless it has one."""
        row = dict(zip(self._names.renamed(tuple(raw)), raw.values(), strict=True))
        for name in raw.keys() - row.keys():
            if name.strip().lower() in KEPT_AS_SPELLED:
                row[name] = raw[name]
        for name in NESTED:
            if isinstance(row.get(name), str) and row[name].lstrip().startswith("{"):
                row[name] = _parse_text(row[name], name)
        self._put_answer(row)
        messages = self._prompt(row)
        if self._names.is_supervised:
            messages = self._with_completion(messages, row)
        elif messages and messages[-1].get("tool_calls"):
            raise BadRow(f"{self._choice.prompt!r} ends with a tool call that has no result")
        _refuse_media_columns(row, messages)
        changed = {
            name: value
            for name, value in raw.items()
            if name not in row or (name == "answer" and value and value != row[name])
        }
        return Example(
            row=row,
            messages=messages,
            source=str(row.get("data_source") or self._source),
            conversational=not (messages and isinstance(row[str(self._choice.prompt)], str)),
            as_written=changed,
            id=_id(row) or place,
            tools=_tools(row["tools"]) if "tools" in row else [],
            template_variables=_template_variables(row.get("chat_template_kwargs")),
        )

    def _prompt(self, row: Row) -> list[Message]:
        column = self._choice.prompt
        if column is None or not (self._names.needs_prompt or isinstance(row.get(column), str | list)):
            return []
        if is_empty(prompt := row.get(column)):
            if self._names.needs_prompt:
                raise BadRow(f"the prompt in {column!r} is empty")
            return []
        if isinstance(prompt, str) and _MESSAGES_AS_TEXT.match(prompt):
            prompt = row[column] = _parse_text(prompt, column)
        messages = (
            [{"role": "user", "content": prompt}] if isinstance(prompt, str) else _messages(prompt, column)
        )
        if all(message["role"] == "assistant" for message in messages):
            raise BadRow(f"{column!r} holds only the assistant's reply, which the model is meant to write")
        if template := self._config.prompt_template:
            last = max(number for number, message in enumerate(messages) if message["role"] != "assistant")
            if self._names.is_supervised:  # the conversation begins where a prompt would
                last = next((number for number, each in enumerate(messages) if each["role"] == "user"), last)
            text = messages[last]["content"]
            messages[last] = messages[last] | {
                "content": self._fill(template, row | {column: text, "prompt": text})
            }
        if self._config.system_prompt and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": self._config.system_prompt})
        return messages

    def _with_completion(self, messages: list[Message], row: Row) -> list[Message]:
        """With a completion, the assistant's messages in the prompt are context."""
        column = self._config.answer_key or COMPLETION
        completion, is_answered = _completion(_look_up(row, column)), messages[-1]["role"] == "assistant"
        if not completion and not (is_answered or self._choice.prompt == "messages"):
            raise BadRow(
                f"it has nothing to learn from: {column!r} is missing or empty; data.answer_key names another"
            )
        if completion and completion != messages[-len(completion) :]:
            context = [each | {"weight": 0} if each["role"] == "assistant" else each for each in messages]
            messages = [*context, *completion]
        if row.get("label") is False:
            raise BadRow("its label is false, but every row is learnt from; leave such rows out")
        if any(each.get("weight", 1) not in (0, 1) for each in messages):
            raise BadRow("a message's weight must be 0 or 1")
        if any("function_call" in each for each in messages):
            raise BadRow("no template reads 'function_call'; give the call in 'tool_calls'")
        if not any(map(is_taught, messages[1:])):
            raise BadRow("it has nothing to learn from, as no message is the assistant's")
        return messages

    def _put_answer(self, row: Row) -> None:
        if self._choice.answer is None:
            return
        answer = _look_up(row, self._choice.answer)
        if (
            self._choice.prompt == "question"
            and isinstance(answer, str)
            and (final := _GSM8K_ENDING.search(answer))
        ):
            row.setdefault("solution", answer)
            answer = final[1].replace(",", "") if _THOUSANDS.fullmatch(final[1]) else final[1]
        row["answer"] = answer

    def _fill(self, template: str, row: Row) -> str:
        """Braces that name no column are left alone, as LaTeX is full of them."""
        names = [name for name in _PLACEHOLDER.findall(template) if name in row]
        if not names:
            raise BadRow("data.prompt_template has neither {prompt} nor any other column of this row")
        answers = ("answer", self._config.answer_key) if self._config.answer_key else ANSWERS
        if leaks := [
            name for name in names if name in answers or (self._names.is_supervised and name == COMPLETION)
        ]:
            raise BadRow(f"{{{leaks[0]}}} in data.prompt_template would show the model the reference answer")
        return _PLACEHOLDER.sub(lambda found: str(row.get(found[1], found[0])), template)


def _completion(cell: Any) -> list[Message]:
    """Text counts as messages only if it holds valid ones, as it may be JSON for the model to write."""
    if isinstance(cell, list | dict):
        return _messages(cell if isinstance(cell, list) else [cell], COMPLETION)
    with suppress(BadRow):
        if isinstance(cell, str) and _MESSAGES_AS_TEXT.match(cell):
            return _messages(_parse_text(cell, COMPLETION), COMPLETION)
    return [] if is_empty(cell) else [{"role": "assistant", "content": str(cell)}]


def _look_up(row: Row, name: str) -> Any:
    """A dotted name may be a column's own, or lead into one."""
    if name in row or "." not in name:
        return row.get(name)
    value: Any = row
    for part in name.split("."):
        value = value.get(part) if isinstance(value, dict) else None
    return value


def _id(row: Row) -> str | None:
    found = [row[name] for name in _IDS if name in row]
    if "extra_info" in row:
        found.append(_look_up(row, "extra_info.index"))
    return next((str(each) for each in found if not is_empty(each)), None) if found else None


def _tools(cell: Any) -> list[Any]:
    """A column of that name which holds no schemas, such as a list of names, is just data."""
    tools = _parsed_or_kept(cell)
    schemas = list(map(_parsed_or_kept, tools if isinstance(tools, list) else [tools]))
    return schemas if all(map(_is_schema, schemas)) else []


def _is_schema(tool: Any) -> bool:
    if not isinstance(tool, dict):
        return False
    described = "name" in tool and not tool.keys().isdisjoint(["description", "parameters", "input_schema"])
    return described or isinstance(tool.get("function"), dict)


def _parsed_or_kept(value: Any) -> Any:
    with suppress(BadRow):
        if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
            return _parse_text(value, "")
    return value


def _template_variables(variables: Any) -> dict[str, Any]:
    if is_empty(variables):
        return {}
    if isinstance(variables, str):
        variables = _parse_text(variables, "chat_template_kwargs")
    if not isinstance(variables, dict):
        raise BadRow(f"'chat_template_kwargs' must be a mapping, not {str(variables)[:60]}")
    if reserved := [name for name in variables if name in _SET_BY_US]:
        raise BadRow(f"'chat_template_kwargs' cannot set {reserved[0]}, which megarl sets itself")
    return variables


def _parse_text(text: str, column: str) -> Any:
    """JSON, or the Python literal that pandas writes."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        try:
            return ast.literal_eval(text.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            raise BadRow(f"{column!r} looks like JSON, but does not parse: {error}") from error


def _refuse_media_columns(row: Row, messages: list[Message]) -> None:
    """verl and TRL keep a prompt's images beside it, and some chat formats beside a message's content."""
    for holder in (row, *messages) if messages else ():
        for name in filter(_MEDIA_COLUMN.fullmatch, holder):
            cell = holder[name]
            if not (first := cell[0] if isinstance(cell, list) and cell else cell):
                continue
            is_marked = any(_MEDIA_MARK.search(message["content"]) for message in messages)
            if holder is not row or is_marked or _is_media(first):
                raise BadRow(
                    f"the prompt comes with {name!r}, but megarl trains on text only; "
                    "rename that field if the model is not meant to see it"
                )


def _is_media(value: Any) -> bool:
    """A mere name, such as a container's, is no image."""
    if isinstance(value, dict):
        return any(map(_is_media, value.values()))
    if isinstance(value, str):
        kind, _ = mimetypes.guess_type(value)  # by its suffix, or the start of a data URL
        return bool(kind and _MEDIA.match(kind))
    return isinstance(value, bytes)


def _messages(prompt: Any, column: str) -> list[Message]:
    if not (
        isinstance(prompt, list)
        and all(isinstance(m, dict) and isinstance(m.get("role"), str) for m in prompt)
    ):
        raise BadRow(
            f"{column!r} must be text, or a list of messages with role and content, not {str(prompt)[:60]}"
        )
    # Parquet gives every message the fields of all the others, as nulls.
    messages = [{name: value for name, value in message.items() if value is not None} for message in prompt]
    for message in messages:
        message["role"] = message["role"].strip().lower()
        if message["role"] not in _ROLES:  # many templates would leave the message out without a word
            raise BadRow(f"the role {message['role']!r} is none of {', '.join(_ROLES)}")
        content = message.get("content", "" if "tool_calls" in message else None)
        for part in content if isinstance(content, list) else ():
            if isinstance(part, dict) and (kind := _MEDIA.search(str(part.get("type")))):
                raise BadRow(f"{column!r} holds a part of the type {kind[0]}, but megarl trains on text only")
        if isinstance(content, list) and all(
            isinstance(p, dict) and isinstance(p.get("text"), str) for p in content
        ):
            content = "".join(part["text"] for part in content)
        if not isinstance(content, str):
            raise BadRow(f"a message's content in {column!r} must be text, not {str(content)[:60]}")
        message["content"] = content
        if calls := message.pop("tool_calls", None):
            message["tool_calls"] = _tool_calls(calls)
    return messages


def _tool_calls(calls: Any) -> list[Any]:
    """OpenAI's form has the arguments as JSON text, which most templates would encode again."""
    calls = _parse_text(calls, "tool_calls") if isinstance(calls, str) else calls
    if not (isinstance(calls, list) and all(isinstance(call, dict) for call in calls)):
        raise BadRow(f"'tool_calls' must be a list of calls, not {str(calls)[:60]}")
    parsed = []
    for call in calls:
        function = call.get("function", call)
        if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
            raise BadRow(f"a tool call has no name: {str(call)[:60]}")
        arguments = _parsed_or_kept(function.get("arguments") or {})
        outer = call if "function" in call else {}
        parsed.append({"type": "function", **outer, "function": function | {"arguments": arguments}})
    return parsed
