"""What a row means: finds its prompt and reference answer in the schemas that people have."""

import ast
import json
import re
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from megarl.data.config import DataConfig
from megarl.samples import Message, Row

MAX_ROW_BYTES = 8 << 20
TOO_LARGE = f"the row is over the limit of {MAX_ROW_BYTES >> 20} MiB"

_PROMPTS = ("prompt", "messages", "question", "problem", "instruction", "input")
_ANSWERS = ("answer", "reward_model.ground_truth", "label", "ground_truth", "solution")
_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
_NESTED = ("reward_model", "extra_info")  # verl's; a CSV holds them as text
_MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']""")
_GSM8K_ENDING = re.compile(r"####\s*(\S+)\s*$")
_PLACEHOLDER = re.compile(r"\{(\w+)\}")


class BadRow(Exception):
    def __init__(self, problem: str, number: int = 0) -> None:
        super().__init__(problem)
        self.number = number


@dataclass(frozen=True)
class Example:
    row: Row  # with its reference answer, if it has one, under `answer`
    messages: list[Message]
    source: str
    conversational: bool = True  # the file gave messages, not a string
    as_written: Row = field(
        default_factory=dict
    )  # where `row` differs from the file; None for other files' columns


NO_ROWS = (Example({}, [], "env"),)
"""What an environment without data is reset with."""


class RowReader:
    def __init__(self, config: DataConfig, needs_prompt: bool = True) -> None:
        """An environment makes its own prompts, so its rows may hold anything."""
        self._config, self._needs_prompt = config, needs_prompt
        self._prompts = (config.prompt_key,) if config.prompt_key else _PROMPTS
        self._answers = (config.answer_key,) if config.answer_key else _ANSWERS
        known = (*_ANSWERS, *_NESTED, "data_source", *self._prompts, *self._answers)
        self._spellings = {name.lower(): name for name in known}
        self._rename = lru_cache(64)(self._canonical_names)

    def is_prompt_column(self, name: str) -> bool:
        return not self._needs_prompt or self._spellings.get(name.lower()) in self._prompts

    def read(self, raw: Any, file_name: str) -> Example:
        if not isinstance(raw, dict):
            raise BadRow(f"expected an object with named fields, not {str(raw)[:40]!r}")
        row = dict(zip(self._rename(tuple(raw)), raw.values(), strict=True))
        for name in _NESTED:
            if isinstance(row.get(name), str) and row[name].lstrip().startswith("{"):
                row[name] = _parse_text(row[name], name)
        source = str(row.get("data_source") or file_name)
        if not self._needs_prompt and not any(
            isinstance(row.get(name), str | list) for name in self._prompts
        ):
            self._find_answer(row, "")
            return Example(row, [], source)
        column = self._prompt_column(row)
        prompt = row[column]
        if isinstance(prompt, str) and _MESSAGES_AS_TEXT.match(prompt):
            prompt = row[column] = _parse_text(prompt, column)
        self._find_answer(row, column)
        messages = (
            [{"role": "user", "content": prompt}] if isinstance(prompt, str) else _messages(prompt, column)
        )
        if template := self._config.prompt_template:
            last = messages[-1]
            messages[-1] = last | {
                "content": self._fill(template, row | {column: last["content"], "prompt": last["content"]})
            }
        if self._config.system_prompt and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": self._config.system_prompt})
        changed = {
            name: value
            for name, value in raw.items()
            if name not in row or (name == "answer" and value and value != row[name])
        }
        return Example(row, messages, source, not isinstance(prompt, str), changed)

    def _canonical_names(self, names: tuple[str, ...]) -> list[str]:
        """The columns that we read may be in any case. Others stay as the file has them."""
        renamed = [self._spellings.get(name.strip().lower(), name) for name in names]
        if len(set(renamed)) < len(renamed):
            raise BadRow(f"two of the columns {list(names)} differ only in case")
        return renamed

    def _prompt_column(self, row: Row) -> str:
        filled = [name for name in self._prompts if not _is_empty(row.get(name))]
        if len(filled) == 1 or filled[:1] == ["prompt"]:
            return filled[0]
        if filled:
            raise BadRow(f"the prompt could be any of {filled}; choose with data.prompt_key")
        if present := [name for name in self._prompts if name in row]:
            raise BadRow(f"the prompt in {present[0]!r} is empty")
        raise BadRow(
            f"no column {self._prompts[0]!r} among {list(row)}; name the prompt's in data.prompt_key"
        )

    def _find_answer(self, row: Row, prompt_column: str) -> None:
        for name in self._answers:
            answer: Any = row.get(name)
            if answer is None and "." in name:
                outer, _, inner = name.partition(".")
                answer = row[outer].get(inner) if isinstance(row.get(outer), dict) else None
            if not _is_empty(answer):
                break
        else:
            if self._config.answer_key and self._config.answer_key.partition(".")[0] not in row:
                raise BadRow(f"no column {self._config.answer_key!r} (data.answer_key) among {list(row)}")
            return
        if (
            prompt_column == "question"
            and isinstance(answer, str)
            and (final := _GSM8K_ENDING.search(answer))
        ):
            row.setdefault("solution", answer)
            answer = final[1].replace(",", "")
        row["answer"] = answer

    def _fill(self, template: str, row: Row) -> str:
        """Braces that name no column are left alone, as LaTeX is full of them."""
        names = [name for name in _PLACEHOLDER.findall(template) if name in row]
        if not names:
            raise BadRow("data.prompt_template has neither {prompt} nor any other column of this row")
        if leaks := [name for name in names if name == "answer" or name in self._answers]:
            raise BadRow(f"{{{leaks[0]}}} in data.prompt_template would show the model the reference answer")
        return _PLACEHOLDER.sub(lambda found: str(row.get(found[1], found[0])), template)


def _is_empty(value: Any) -> bool:
    return not value.strip() if isinstance(value, str) else value is None or value == []


def _parse_text(text: str, column: str) -> Any:
    """JSON, or the Python literal that pandas writes."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        try:
            return ast.literal_eval(text.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            raise BadRow(f"{column!r} looks like JSON, but does not parse: {error}") from error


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
        if isinstance(content, list) and all(
            isinstance(p, dict) and isinstance(p.get("text"), str) for p in content
        ):
            content = "".join(part["text"] for part in content)
        if not isinstance(content, str):
            raise BadRow(f"a message's content in {column!r} must be text, not {str(content)[:60]}")
        message["content"] = content
    if messages[-1]["role"] == "assistant":
        raise BadRow(f"{column!r} ends with the assistant's reply, which the model is meant to write")
    return messages
