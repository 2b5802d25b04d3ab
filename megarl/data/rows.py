"""Reads a row's prompt, reference answer, id and tools, from the common dataset schemas."""

import re
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from megarl.chat.dialects import Unreadable, normalised, parse_text, read_messages, read_tools, take_tools
from megarl.chat.message import Message, Part, Text, as_dicts, image_sources
from megarl.config.data import DataConfig
from megarl.data.choosing import ANSWERS, CONVERSATIONS, ColumnChoice, KnownColumns, is_empty
from megarl.data.images import RowImages
from megarl.data.limits import BadRow
from megarl.data.pairs import SIDES, Pair, split_pair, split_texts
from megarl.samples import Row

_RESERVED = ("messages", "conversation", "tokenize", "add_generation_prompt", "continue_final_message")
_IDS = ("id", "ID", "uid", "unique_id", "task_id")
_ALWAYS_READ = ("system", "tools", "functions", "data_source", "chat_template_kwargs", "enable_thinking")
_MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']""")
_GSM8K_ENDING = re.compile(r"####\s*(\S+|[^\na-zA-Z]+?)\s*\Z")  # `#### some words` is a Markdown heading
_THOUSANDS = re.compile(r"[-+]?\$?\d{1,3}(,\d{3})+(\.\d+)?")
_WHOLE_PROMPT = "\U0010fffb"  # a private-use character, which stands for a prompt that has images
_PLACEHOLDER = re.compile(r"\{(\w+)\}")


@dataclass(frozen=True)
class Example:
    """A dataset row, with the prompt, id and tools that megarl has read from it."""

    row: Row  # with its reference answer, if it has one, under `answer`
    messages: list[Message]
    source: str
    conversational: bool = True  # the file gave messages, not a string
    # The file's own value for each cell that `row` changed, and None for columns that only other rows have.
    as_written: Row = field(default_factory=dict)
    id: str = ""
    tools: list[Any] = field(default_factory=list)
    template_variables: dict[str, Any] = field(default_factory=dict)
    # In a pair, `messages` has the prompt, the chosen and the rejected. The last two start here.
    pair_starts: Sequence[int] = ()

    @property
    def sides(self) -> list["Example"]:
        """The chosen and the rejected conversation, each with the prompt."""
        (chosen, rejected), messages = self.pair_starts, self.messages
        whole = messages[:rejected], messages[:chosen] + messages[rejected:]
        return [replace(self, messages=each, pair_starts=()) for each in whole]

    @property
    def row_with_messages(self) -> Row:
        """The row as an environment or an agent receives it."""
        return self.row | ({"messages": as_dicts(self.messages)} if self.messages else {})


NO_ROWS = (Example({}, [], "env"),)
"""The dataset of an environment that has no data: one empty row."""


class RowReader:
    """Turns the raw rows of one file into `Example`s. Raises `BadRow` or `Unreadable` for an invalid row."""

    def __init__(
        self,
        config: DataConfig,
        names: KnownColumns,
        choice: ColumnChoice,
        source: str,
        images: RowImages | None = None,
    ) -> None:
        self._config, self._names, self._choice, self._source = config, names, choice, source
        self._images = images or RowImages(config)

    def read(self, raw: Row, location: str) -> Example:
        """`location` is the row's file and line, and serves as its id if it has none."""
        row = self._names.as_row(raw)
        self._set_answer(row)
        pair = self._pair(row) if self._names.has_pairs else None
        messages, tools = take_tools(pair.prompt if pair else self._prompt(row))
        if messages:
            messages = self._apply_prompt_settings(messages, row)
        for name in ("tools", "functions"):
            if name in row:
                tools += [tool for tool in read_tools(row[name], name) if tool not in tools]
        pair_starts = (len(messages), len(messages) + len(pair.chosen)) if pair else ()
        if pair:
            messages = [*_masked(messages), *pair.chosen, *pair.rejected]
        elif self._names.is_supervised:
            messages = self._with_completion(messages, row)
        elif messages and messages[-1].calls:
            raise BadRow(f"{self._choice.prompt!r} ends with a tool call that has no result")
        try:
            messages, with_paths = self._images.read(messages, row, self._choice.prompt)
        except Unreadable as error:
            raise BadRow(f"in the row {_row_id(row)}, {error}" if _row_id(row) else str(error)) from error
        # The prompt under the file's own spelling must not keep its images' bytes either.
        replaced = {id(cell): with_paths[name] for name, cell in row.items()} if with_paths is not row else {}
        row = with_paths
        changed = {
            name: replaced.get(id(value), value)
            for name, value in raw.items()
            if name not in row or (name == "answer" and value and value != row[name])
        }
        return Example(
            row=row,
            messages=messages,
            source=str(row.get("data_source") or self._source),
            conversational=not (messages and isinstance(row.get(str(self._choice.prompt)), str)),
            as_written=changed,
            id=_row_id(row) or location,
            tools=tools,
            template_variables=_enable_thinking(row) | _template_variables(row),
            pair_starts=pair_starts,
        )

    def _pair(self, row: Row) -> Pair:
        prompt, cells = self._prompt(row), [row.get(name) for name in SIDES]
        for name, cell in zip(SIDES, cells, strict=True):
            if not isinstance(cell, str | int | float | list | dict) or (
                is_empty(cell) and not isinstance(cell, str)
            ):
                raise BadRow(f"a row of preferences needs {name!r}, which is missing or empty")
        if not prompt and all(isinstance(cell, str) and not _MESSAGES_AS_TEXT.match(cell) for cell in cells):
            return split_texts(str(cells[0]), str(cells[1]), self._config.chat_template == "none")
        chosen, rejected = (
            _completion(cell, name) or [Message.of("assistant", "")]
            for name, cell in zip(SIDES, cells, strict=True)
        )
        return split_pair(prompt, chosen, rejected)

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
        if column != "instruction":
            return [Message.of("user", prompt)]
        alpaca_input = self._unless_in_template(row, "input")
        text = prompt if is_empty(alpaca_input) else f"{prompt}\n\n{alpaca_input}"
        return [*_history(self._unless_in_template(row, "history")), Message.of("user", text)]

    def _apply_prompt_settings(self, messages: list[Message], row: Row) -> list[Message]:
        """Applies `data.prompt_template`, and adds the row's or the run's system message."""
        column = str(self._choice.prompt)
        if all(message.role == "assistant" for message in messages):
            raise BadRow(f"{column!r} holds only the assistant's reply, which the model is meant to write")
        if template := self._config.prompt_template:
            last = max(number for number, message in enumerate(messages) if message.role != "assistant")
            if self._names.is_supervised:  # the first user message is the prompt
                last = next((n for n, message in enumerate(messages) if message.role == "user"), last)
            messages[last] = self._in_template(messages[last], template, row, column)
        cell = self._unless_in_template(row, "system")
        system = [] if is_empty(cell) else _messages([{"role": "system", "content": cell}], "system")
        if messages[0].role == "system":
            if system and system[0].text != messages[0].text:
                raise BadRow(f"the column 'system' differs from the system message in {column!r}")
            return messages
        if not system and self._config.system_prompt:
            system = [Message.of("system", self._config.system_prompt)]
        return [*system, *messages]

    def _in_template(self, message: Message, template: str, row: Row, column: str) -> Message:
        text = _WHOLE_PROMPT if image_sources([message]) else message.text
        filled = self._fill_template(template, row | {column: text, "prompt": text})
        if text is not _WHOLE_PROMPT:
            return message.with_text(filled)
        first, *others = filled.split(_WHOLE_PROMPT)  # the images keep their places within the prompt
        parts: list[Part] = [Text(first)] if others else [*image_sources([message]), Text(first)]
        parts += [part for after in others for part in (*message.content, Text(after))]
        return replace(message, parts=normalised([part for part in parts if part != Text("")]))

    def _unless_in_template(self, row: Row, name: str) -> Any:
        """Returns the cell, or None if `data.prompt_template` already places this column."""
        return None if f"{{{name}}}" in (self._config.prompt_template or "") else row.get(name)

    def _with_completion(self, messages: list[Message], row: Row) -> list[Message]:
        """Appends the row's completion, if any. The prompt's assistant messages are then masked."""
        is_alpaca = self._choice.prompt == "instruction" and "completion" not in row
        column = self._config.answer_key or ("output" if is_alpaca else "completion")
        completion, is_answered = _completion(_look_up(row, column)), messages[-1].role == "assistant"
        if not completion and not (is_answered or self._choice.prompt in CONVERSATIONS):
            problem = f"{column!r} is missing or empty; data.answer_key names another"
            raise BadRow(f"it has nothing to learn from: {problem}")
        if completion and completion != messages[-len(completion) :]:
            if not is_alpaca:  # Alpaca's history is trained on, as in LLaMA-Factory
                messages = _masked(messages)
            messages = [*messages, *completion]
        if row.get("label") is False:
            raise BadRow("its label is false, but every row is learnt from; leave such rows out")
        if not any(message.is_taught for message in messages[1:]):
            raise BadRow("it has nothing to learn from, as no message is the assistant's")
        return messages

    def _set_answer(self, row: Row) -> None:
        if self._choice.answer is None:
            return
        answer = _look_up(row, self._choice.answer)
        may_be_gsm8k = self._choice.prompt == "question" and isinstance(answer, str)
        if may_be_gsm8k and (final := _GSM8K_ENDING.search(answer)):
            row.setdefault("solution", answer)
            answer = final[1].replace(",", "") if _THOUSANDS.fullmatch(final[1]) else final[1]
        row["answer"] = answer

    def _fill_template(self, template: str, row: Row) -> str:
        """Substitutes `{column}` placeholders. Other braces stay, as LaTeX is full of them."""
        names = [name for name in _PLACEHOLDER.findall(template) if name in row]
        if not names:
            raise BadRow("data.prompt_template has neither {prompt} nor any other column of this row")
        answers = ["answer", self._config.answer_key] if self._config.answer_key else list(ANSWERS)
        if self._names.is_supervised:
            answers += ["completion", "output"]
        if leaks := [name for name in names if name in answers]:
            raise BadRow(f"{{{leaks[0]}}} in data.prompt_template would show the model the reference answer")
        return _PLACEHOLDER.sub(lambda match: str(row.get(match[1], match[0])), template)


def unread_columns(
    columns: Iterable[str], chosen: Collection[str | None], config: DataConfig, is_supervised: bool
) -> list[str]:
    """The columns that `RowReader` puts into no message or reference answer, beside the `chosen` ones."""
    read = {*chosen, *_ALWAYS_READ, *_IDS, *_PLACEHOLDER.findall(config.prompt_template or "")}
    if "instruction" in chosen:
        read |= {"input", "history", "output"} if is_supervised else {"input", "history"}
    if is_supervised:
        read |= {config.answer_key or "completion", "label"}
    folded = {name.lower().partition(".")[0] for name in read if name}
    return [name for name in columns if name.strip().lower() not in folded]


def _masked(messages: Sequence[Message]) -> list[Message]:
    return [replace(each, is_masked=True) if each.is_taught else each for each in messages]


def _completion(cell: Any, column: str = "completion") -> list[Message]:
    """Text that is not valid messages stays text: it may be JSON for the model to write."""
    if isinstance(cell, list | dict):
        return _messages(cell if isinstance(cell, list) else [cell], column)
    with suppress(BadRow, Unreadable):
        if isinstance(cell, str) and _MESSAGES_AS_TEXT.match(cell):
            return _messages(parse_text(cell, column), column)
    return [] if is_empty(cell) else [Message.of("assistant", str(cell))]


def _look_up(row: Row, name: str) -> Any:
    """Looks up a column by its literal name, or else as a dotted path into nested fields."""
    if name in row or "." not in name:
        return row.get(name)
    value: Any = row
    for part in name.split("."):
        value = value.get(part) if isinstance(value, dict) else None
    return value


def _row_id(row: Row) -> str | None:
    candidates = [row[name] for name in _IDS if name in row]
    if "extra_info" in row:
        candidates.append(_look_up(row, "extra_info.index"))
    return next((str(value) for value in candidates if not is_empty(value)), None)


def _enable_thinking(row: Row) -> dict[str, Any]:
    if is_empty(cell := row.get("enable_thinking")):
        return {}
    if (switch := str(cell).strip().lower()) not in ("true", "false", "1", "0"):
        raise BadRow(f"'enable_thinking' must be true or false, not {cell!s:.60}")
    return {"enable_thinking": switch in ("true", "1")}


def _template_variables(row: Row) -> dict[str, Any]:
    if is_empty(variables := row.get("chat_template_kwargs")):
        return {}
    if isinstance(variables, str):
        variables = parse_text(variables, "chat_template_kwargs")
    if not isinstance(variables, dict):
        raise BadRow(f"'chat_template_kwargs' must be a mapping, not {str(variables)[:60]}")
    if reserved := [name for name in variables if name in _RESERVED]:
        raise BadRow(f"'chat_template_kwargs' cannot set {reserved[0]}, which megarl sets itself")
    return variables


def _messages(cell: Any, column: str) -> list[Message]:
    try:
        return read_messages(cell)
    except Unreadable as error:
        raise BadRow(f"in {column!r}, {error}") from error


def _history(cell: Any) -> list[Message]:
    """Reads Alpaca's `history` column: earlier exchanges, as [instruction, output] pairs."""
    if is_empty(cell):
        return []
    pairs = parse_text(cell, "history") if isinstance(cell, str) else cell
    is_list = isinstance(pairs, list | tuple)
    if not (is_list and all(type(pair) is list and list(map(type, pair)) == [str, str] for pair in pairs)):
        raise BadRow(f"'history' must be a list of [instruction, output] pairs, not {cell!s:.60}")
    return [message for pair in pairs for message in map(Message.of, ("user", "assistant"), pair)]
