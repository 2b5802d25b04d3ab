"""Chooses which columns of a file hold the prompt and the reference answer, once for all of its rows."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from megarl.chat.dialects import parse_text
from megarl.config.data import DataConfig
from megarl.data.limits import MAX_ROW_BYTES, BadRow
from megarl.data.pairs import SIDES

CONVERSATIONS = ("messages", "conversations")  # OpenAI's and ShareGPT's
_ALPACA_PROMPT = ["instruction", "input"]
_PROMPTS = ("prompt", *CONVERSATIONS, "question", "problem", *_ALPACA_PROMPT)
_LIKELY_ANSWERS = ("label", "ground_truth", "final_answer", "expected_answer")
_WORKED_ANSWER = "solution"
ANSWERS = ("answer", "reward_model.ground_truth", *_LIKELY_ANSWERS, _WORKED_ANSWER)
_ANSWER_LIKE = re.compile(r"(?i)(?:.*[ _-])?(?:answers?|target|gold)|finalanswer|ground[ -]?truth")
_NESTED = ("reward_model", "extra_info")  # verl's; a CSV holds them as text
# A row keeps these under the file's own spelling too, for rewards and environments that read them.
_KEPT_AS_SPELLED = (
    *("tools", "functions", "chat_template_kwargs", "enable_thinking", "final_answer", "expected_answer"),
    *("system", "history", "input", "output"),
)
_OTHERS = (*_NESTED, "data_source", *_KEPT_AS_SPELLED)


@dataclass(frozen=True)
class ColumnChoice:
    """The columns of one file that hold the prompt and the reference answer."""

    prompt: str | None  # None only for an environment
    answer: str | None
    rivals: tuple[str, ...] = ()  # other columns that may hold the answer


@dataclass
class _ColumnStats:
    present: dict[str, int] = field(default_factory=dict)  # the first row that has each column
    filled: dict[str, int] = field(default_factory=dict)  # the first row where each column is not empty
    answers_differ: bool = False  # whether the `_LIKELY_ANSWERS` columns disagree in any row


class KnownColumns:
    """The column names that megarl recognises, in any case, and the rules for choosing among them."""

    def __init__(
        self,
        config: DataConfig,
        needs_prompt: bool = True,
        is_supervised: bool = False,
        max_row_bytes: int = MAX_ROW_BYTES,
        has_pairs: bool = False,
    ) -> None:
        """`needs_prompt` is false for an environment, which makes its own prompts from any columns."""
        self._answer_key, self.max_row_bytes = config.answer_key, max_row_bytes
        self.needs_prompt = needs_prompt and not has_pairs  # a pair may imply its prompt
        self.is_supervised, self.has_pairs = is_supervised, has_pairs
        self.allows_multiline_cells = "multiline_cells" in config.allow
        self._prompts = (config.prompt_key,) if config.prompt_key else _PROMPTS
        known = (*ANSWERS, *_OTHERS, *self._prompts, *filter(None, [config.answer_key]))
        if is_supervised:
            known += SIDES if has_pairs else ("completion",)
        self._spellings = {name.lower(): name for name in known}
        self._cached_names = lru_cache(64)(self._canonical_names)

    def is_known(self, name: str) -> bool:
        return name.lower() in self._spellings

    def is_prompt(self, name: str) -> bool:
        return self._spellings.get(name.lower()) in (*self._prompts, *(SIDES if self.has_pairs else ()))

    def normalize(self, raw: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(self._cached_names(tuple(raw)), raw.values(), strict=True))

    def as_row(self, raw: dict[str, Any]) -> dict[str, Any]:
        """Normalises the names as rewards and environments see them, and parses nested columns."""
        row = self.normalize(raw)
        for name in raw.keys() - row.keys():
            if name.strip().lower() in _KEPT_AS_SPELLED:
                row[name] = raw[name]
        for name in _NESTED:
            if isinstance(row.get(name), str) and row[name].lstrip().startswith("{"):
                row[name] = parse_text(row[name], name)
        return row

    def choose(self, rows: Iterable[tuple[int, Any]]) -> ColumnChoice:
        """Chooses the columns from all of a file's (number, row) pairs."""
        stats = _ColumnStats()
        for number, raw in rows:
            if not isinstance(raw, dict):
                raise BadRow(f"expected an object with named fields, not {str(raw)[:40]!r}", number)
            try:
                self._record_row(self.normalize(raw), number, stats)
            except BadRow as error:
                raise BadRow(str(error), number) from error
        if not stats.present:
            return ColumnChoice(None, None)
        if self.has_pairs:
            return ColumnChoice(self._choose_prompt(stats), None)
        if self.is_supervised:
            chats = [name for name in CONVERSATIONS if name in stats.filled and name in self._prompts]
            is_whole_chat = chats and "completion" not in stats.filled
            return ColumnChoice(chats[0] if is_whole_chat else self._choose_prompt(stats), None)
        prompt, (answer, *rivals) = self._choose_prompt(stats), self._candidate_answers(stats)
        if answer is None and prompt == "instruction" and "output" in stats.filled:
            answer = "output"
        return ColumnChoice(prompt, answer, tuple(map(str, rivals)))

    def _record_row(self, row: dict[str, Any], number: int, stats: _ColumnStats) -> None:
        for name, value in row.items():
            stats.present.setdefault(name, number)
            is_usable = self.needs_prompt or name not in self._prompts or isinstance(value, str | list)
            if name not in stats.filled and is_usable and not is_empty(value):
                stats.filled[name] = number
        if isinstance(nested := row.get("reward_model"), dict | str) and "ground_truth" in nested:
            stats.present.setdefault("reward_model.ground_truth", number)
        if not stats.answers_differ:
            stats.answers_differ = len({str(row[name]) for name in _LIKELY_ANSWERS if name in row}) > 1

    def _choose_prompt(self, stats: _ColumnStats) -> str | None:
        filled = [name for name in self._prompts if name in stats.filled]
        if len(filled) == 1 or filled[:1] == ["prompt"] or filled == _ALPACA_PROMPT:
            return filled[0]
        if filled:
            problem = f"the prompt could be any of {filled}; choose with data.prompt_key"
            raise BadRow(problem, max(stats.filled[name] for name in filled))
        if not self.needs_prompt:
            return None
        if empty := [name for name in self._prompts if name in stats.present]:
            return empty[0]
        problem = f"no column {self._prompts[0]!r} among {list(stats.present)}"
        raise BadRow(f"{problem}; name the prompt's in data.prompt_key", min(stats.present.values()))

    def _candidate_answers(self, stats: _ColumnStats) -> Sequence[str | None]:
        """Returns the answer column to use, followed by other columns that may hold the answer."""
        present = stats.present
        if key := self._answer_key:
            if key not in present and key.partition(".")[0] not in present:
                problem = f"no column {key!r} (data.answer_key) among {list(present)}"
                raise BadRow(problem, min(present.values()))
            return [key]
        if "reward_model.ground_truth" in present and "answer" not in stats.filled:
            return ["reward_model.ground_truth"]
        if "answer" in present:
            return ["answer", *(name for name in _LIKELY_ANSWERS if name in present and name != "label")]
        worked = [_WORKED_ANSWER] if _WORKED_ANSWER in present else []
        candidates = [name for name in _LIKELY_ANSWERS if name in present] or list(worked)
        if candidates in (worked, ["label"]) and candidates:  # these names have other meanings too
            candidates += [name for name in present if _ANSWER_LIKE.fullmatch(name)]
        elif not stats.answers_differ and len({present[name] for name in candidates}) == 1:
            return candidates[:1]
        if len(candidates) > 1 and self.needs_prompt:  # an environment may not read it at all
            problem = f"the reference answer could be any of {candidates}; choose with data.answer_key"
            raise BadRow(problem, max(present[name] for name in candidates))
        return [*candidates, *worked] if candidates == ["label"] else candidates or [None]

    def _canonical_names(self, names: tuple[str, ...]) -> list[str]:
        """Maps recognised column names to their standard spelling, and leaves the others unchanged."""
        result = [self._spellings.get(name.strip().lower(), name) for name in names]
        if len(set(result)) < len(result):
            raise BadRow(f"two of the columns {list(names)} differ only in case")
        return result


def is_empty(value: Any) -> bool:
    """Whether a cell is missing or blank. NaN counts, as pandas writes it for a missing value."""
    return not value.strip() if isinstance(value, str) else value is None or value == [] or value != value
