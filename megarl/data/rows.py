"""What a row means: its prompt, reference answer, id and tools, in the schemas that people have."""

import mimetypes
import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from megarl.chat.dialects import Unreadable, parse_text, read_messages, read_tools, take_tools
from megarl.chat.message import Message, as_dicts
from megarl.config.data import DataConfig
from megarl.data.choosing import (
    ANSWERS,
    COMPLETION,
    CONVERSATIONS,
    INSTRUCTION,
    KEPT_AS_SPELLED,
    NESTED,
    OUTPUT,
    Choice,
    KnownNames,
    is_empty,
)
from megarl.data.limits import BadRow
from megarl.samples import Row

_SET_BY_US = ("messages", "conversation", "tokenize", "add_generation_prompt", "continue_final_message")
_IDS = ("id", "ID", "uid", "unique_id", "task_id")
_MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']""")
_GSM8K_ENDING = re.compile(r"####\s*(\S+|[^\na-zA-Z]+?)\s*\Z")  # words would be a Markdown heading
_THOUSANDS = re.compile(r"[-+]?\$?\d{1,3}(,\d{3})+(\.\d+)?")
_MEDIA = re.compile("image|video|audio")
_MEDIA_COLUMN = re.compile("(image|video|audio)(_url|_path)?s?", re.IGNORECASE)
_MEDIA_MARK = re.compile(r"<(image|video|start_of_image|\|image_pad\||\|video_pad\|)>")
_PLACEHOLDER = re.compile(r"\{(\w+)\}")


@dataclass(frozen=True)
class Example:
    """A row of a data set, with what megarl has read from it."""

    row: Row  # with its reference answer, if it has one, under `answer`
    messages: list[Message]
    source: str
    conversational: bool = True  # the file gave messages, not a string
    # Where `row` differs from the file, and None for other files' columns.
    as_written: Row = field(default_factory=dict)
    id: str = ""
    tools: list[Any] = field(default_factory=list)
    template_variables: dict[str, Any] = field(default_factory=dict)

    @property
    def row_with_messages(self) -> Row:
        """What an environment or an agent is given."""
        return self.row | ({"messages": as_dicts(self.messages)} if self.messages else {})


NO_ROWS = (Example({}, [], "env"),)
"""What an environment without data is reset with."""


class RowReader:
    """Reads the rows of one file. It raises `BadRow` or `Unreadable`."""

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
                row[name] = parse_text(row[name], name)
        self._put_answer(row)
        messages, tools = take_tools(self._prompt(row))
        messages = messages and self._shaped(messages, row)
        for name in ("tools", "functions"):
            tools += [tool for tool in read_tools(row[name]) if tool not in tools] if name in row else []
        if self._names.is_supervised:
            messages = self._with_completion(messages, row)
        elif messages and messages[-1].calls:
            raise BadRow(f"{self._choice.prompt!r} ends with a tool call that has no result")
        _refuse_media_columns(row, messages, self._choice.prompt)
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
            tools=tools,
            template_variables=_thinking_switch(row.get("enable_thinking"))
            | _template_variables(row.get("chat_template_kwargs")),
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
            prompt = row[column] = parse_text(prompt, column)
        if not isinstance(prompt, str):
            return _messages(prompt, column)
        if column != INSTRUCTION:
            return [Message.of("user", prompt)]
        given = self._unless_in_template(row, "input")
        text = prompt if is_empty(given) else f"{prompt}\n\n{given}"
        return [*_history(self._unless_in_template(row, "history")), Message.of("user", text)]

    def _shaped(self, messages: list[Message], row: Row) -> list[Message]:
        """With `data.prompt_template` applied, and with the row's or the run's system message."""
        column = str(self._choice.prompt)
        if all(message.role == "assistant" for message in messages):
            raise BadRow(f"{column!r} holds only the assistant's reply, which the model is meant to write")
        if template := self._config.prompt_template:
            last = max(number for number, message in enumerate(messages) if message.role != "assistant")
            if self._names.is_supervised:  # the conversation begins where a prompt would
                last = next((number for number, each in enumerate(messages) if each.role == "user"), last)
            text = messages[last].text
            messages[last] = messages[last].with_text(
                self._fill(template, row | {column: text, "prompt": text})
            )
        own = self._unless_in_template(row, "system")
        system = [] if is_empty(own) else _messages([{"role": "system", "content": own}], "system")
        if messages[0].role == "system":
            if system and system[0].text != messages[0].text:
                raise BadRow(f"the column 'system' differs from the system message in {column!r}")
            return messages
        if not system and self._config.system_prompt:
            system = [Message.of("system", self._config.system_prompt)]
        return [*system, *messages]

    def _unless_in_template(self, row: Row, name: str) -> Any:
        """A column that `data.prompt_template` puts in its own place is put in no other."""
        return None if f"{{{name}}}" in (self._config.prompt_template or "") else row.get(name)

    def _with_completion(self, messages: list[Message], row: Row) -> list[Message]:
        """With a completion, the assistant's messages in the prompt are context."""
        is_alpaca = self._choice.prompt == INSTRUCTION and COMPLETION not in row
        column = self._config.answer_key or (OUTPUT if is_alpaca else COMPLETION)
        completion, is_answered = _completion(_look_up(row, column)), messages[-1].role == "assistant"
        if not completion and not (is_answered or self._choice.prompt in CONVERSATIONS):
            raise BadRow(
                f"it has nothing to learn from: {column!r} is missing or empty; data.answer_key names another"
            )
        if completion and completion != messages[-len(completion) :]:
            # Alpaca's history is learnt from, as LLaMA-Factory does.
            context = [
                replace(each, is_masked=True) if each.is_taught and not is_alpaca else each
                for each in messages
            ]
            messages = [*context, *completion]
        if row.get("label") is False:
            raise BadRow("its label is false, but every row is learnt from; leave such rows out")
        if not any(each.is_taught for each in messages[1:]):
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
            name
            for name in names
            if name in answers or (self._names.is_supervised and name in (COMPLETION, OUTPUT))
        ]:
            raise BadRow(f"{{{leaks[0]}}} in data.prompt_template would show the model the reference answer")
        return _PLACEHOLDER.sub(lambda found: str(row.get(found[1], found[0])), template)


def _completion(cell: Any) -> list[Message]:
    """Text counts as messages only if it holds valid ones, as it may be JSON for the model to write."""
    if isinstance(cell, list | dict):
        return _messages(cell if isinstance(cell, list) else [cell], COMPLETION)
    with suppress(BadRow, Unreadable):
        if isinstance(cell, str) and _MESSAGES_AS_TEXT.match(cell):
            return _messages(parse_text(cell, COMPLETION), COMPLETION)
    return [] if is_empty(cell) else [Message.of("assistant", str(cell))]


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


def _thinking_switch(cell: Any) -> dict[str, Any]:
    if is_empty(cell):
        return {}
    if (switch := str(cell).strip().lower()) not in ("true", "false", "1", "0"):
        raise BadRow(f"'enable_thinking' must be true or false, not {cell!s:.60}")
    return {"enable_thinking": switch in ("true", "1")}


def _template_variables(variables: Any) -> dict[str, Any]:
    if is_empty(variables):
        return {}
    if isinstance(variables, str):
        variables = parse_text(variables, "chat_template_kwargs")
    if not isinstance(variables, dict):
        raise BadRow(f"'chat_template_kwargs' must be a mapping, not {str(variables)[:60]}")
    if reserved := [name for name in variables if name in _SET_BY_US]:
        raise BadRow(f"'chat_template_kwargs' cannot set {reserved[0]}, which megarl sets itself")
    return variables


def _refuse_media_columns(row: Row, messages: list[Message], prompt: str | None) -> None:
    """verl and TRL keep a prompt's images in a column beside it. After an image's mark, any column counts."""
    is_marked = any(_MEDIA_MARK.search(message.text) for message in messages)
    for name in (row if is_marked else filter(_MEDIA_COLUMN.fullmatch, row)) if messages else ():
        cell = row[name]
        first = cell[0] if isinstance(cell, list) and cell else cell
        if first and name != prompt and (_is_media(first) or (is_marked and _MEDIA_COLUMN.fullmatch(name))):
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


def _messages(cell: Any, column: str) -> list[Message]:
    try:
        return read_messages(cell)
    except Unreadable as error:
        raise BadRow(f"in {column!r}, {error}") from error


def _history(cell: Any) -> list[Message]:
    """Alpaca's earlier exchanges, as pairs of an instruction and its output."""
    pairs = [] if is_empty(cell) else parse_text(cell, "history") if isinstance(cell, str) else cell
    is_pair = [isinstance(pair, list) and list(map(type, pair)) == [str, str] for pair in pairs]
    if not all(is_pair):
        raise BadRow(f"'history' must be a list of [instruction, output] pairs, not {cell!s:.60}")
    return [
        Message.of(role, text)
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
