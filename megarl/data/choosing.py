"""Which of a file's columns hold the prompt and the reference answer. The choice holds for all its rows."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from megarl.config.data import DataConfig
from megarl.data.limits import BadRow

CONVERSATIONS = ("messages", "conversations")  # OpenAI's and ShareGPT's
INSTRUCTION, OUTPUT = "instruction", "output"  # Alpaca's
_PROMPTS = ("prompt", *CONVERSATIONS, "question", "problem", INSTRUCTION, "input")
_SURE_ANSWERS = ("answer", "reward_model.ground_truth")
_LIKELY_ANSWERS = ("label", "ground_truth", "final_answer", "expected_answer")
_WORKED_ANSWER = "solution"
ANSWERS = (*_SURE_ANSWERS, *_LIKELY_ANSWERS, _WORKED_ANSWER)
_LIKE_AN_ANSWER = re.compile(r"(?i)(?:.*[ _-])?(?:answers?|target|gold)|finalanswer|ground[ -]?truth")
COMPLETION = "completion"
NESTED = ("reward_model", "extra_info")  # verl's; a CSV holds them as text
# Rewards and environments find these under the file's own spelling too.
KEPT_AS_SPELLED = (
    *("tools", "functions", "chat_template_kwargs", "enable_thinking", "final_answer", "expected_answer"),
    *("system", "history", "input", OUTPUT),
)
_OTHERS = (*NESTED, "data_source", *KEPT_AS_SPELLED)


@dataclass(frozen=True)
class Choice:
    prompt: str | None  # None only for an environment
    answer: str | None
    rivals: tuple[str, ...] = ()  # other columns that may hold the answer


@dataclass
class _Survey:
    present: dict[str, int] = field(default_factory=dict)  # the row in which each column first stands
    filled: dict[str, int] = field(default_factory=dict)  # in which it first has a value
    answers_differ: bool = False  # in some row, among `_LIKELY_ANSWERS`


class KnownNames:
    def __init__(self, config: DataConfig, needs_prompt: bool = True, is_supervised: bool = False) -> None:
        """An environment makes its own prompts, so its rows may hold anything."""
        self._answer_key, self.needs_prompt = config.answer_key, needs_prompt
        self.allows_multiline_cells = "multiline_cells" in config.allow
        self._prompts = (config.prompt_key,) if config.prompt_key else _PROMPTS
        known = (*ANSWERS, *_OTHERS, *self._prompts, *filter(None, [config.answer_key]))
        self.is_supervised, known = is_supervised, (*known, *[COMPLETION] * is_supervised)
        self._spellings = {name.lower(): name for name in known}
        self.renamed = lru_cache(64)(self._renamed)

    def is_known(self, name: str) -> bool:
        return name.lower() in self._spellings

    def is_prompt(self, name: str) -> bool:
        return self._spellings.get(name.lower()) in self._prompts

    def choose(self, rows: Iterable[tuple[int, Any]]) -> Choice:
        """From all of a file's rows, each after its number."""
        survey = _Survey()
        for number, raw in rows:
            try:
                if not isinstance(raw, dict):
                    raise BadRow(f"expected an object with named fields, not {str(raw)[:40]!r}")
                self._note(dict(zip(self.renamed(tuple(raw)), raw.values(), strict=True)), number, survey)
            except BadRow as bad:
                raise BadRow(str(bad), number) from bad
        if not survey.present:
            return Choice(None, None)
        if self.is_supervised:
            whole = [name for name in CONVERSATIONS if name in survey.filled and name in self._prompts]
            return Choice(
                whole[0] if whole and COMPLETION not in survey.filled else self._choose_prompt(survey), None
            )
        prompt, (answer, *rivals) = self._choose_prompt(survey), self._candidate_answers(survey)
        if answer is None and prompt == INSTRUCTION and OUTPUT in survey.filled:
            answer = OUTPUT
        return Choice(prompt, answer, tuple(map(str, rivals)))

    def _note(self, row: dict[str, Any], number: int, survey: _Survey) -> None:
        for name, value in row.items():
            survey.present.setdefault(name, number)
            is_usable = self.needs_prompt or name not in self._prompts or isinstance(value, str | list)
            if name not in survey.filled and is_usable and not is_empty(value):
                survey.filled[name] = number
        if isinstance(nested := row.get("reward_model"), dict | str) and "ground_truth" in nested:
            survey.present.setdefault("reward_model.ground_truth", number)
        if not survey.answers_differ:
            survey.answers_differ = len({str(row[name]) for name in _LIKELY_ANSWERS if name in row}) > 1

    def _choose_prompt(self, survey: _Survey) -> str | None:
        filled = [name for name in self._prompts if name in survey.filled]
        if len(filled) == 1 or filled[:1] == ["prompt"] or filled == [INSTRUCTION, "input"]:
            return filled[0]
        if filled:
            problem = f"the prompt could be any of {filled}; choose with data.prompt_key"
            raise BadRow(problem, max(survey.filled[name] for name in filled))
        if not self.needs_prompt:
            return None
        if empty := [name for name in self._prompts if name in survey.present]:
            return empty[0]
        problem = f"no column {self._prompts[0]!r} among {list(survey.present)}"
        raise BadRow(f"{problem}; name the prompt's in data.prompt_key", min(survey.present.values()))

    def _candidate_answers(self, survey: _Survey) -> Sequence[str | None]:
        """The column to use, and then others that may hold the answer instead."""
        present = survey.present
        if key := self._answer_key:
            if key not in present and key.partition(".")[0] not in present:
                problem = f"no column {key!r} (data.answer_key) among {list(present)}"
                raise BadRow(problem, min(present.values()))
            return [key]
        if "reward_model.ground_truth" in present and "answer" not in survey.filled:
            return ["reward_model.ground_truth"]
        if "answer" in present:
            return ["answer", *(name for name in _LIKELY_ANSWERS if name in present and name != "label")]
        worked = [_WORKED_ANSWER] if _WORKED_ANSWER in present else []
        candidates = [name for name in _LIKELY_ANSWERS if name in present] or list(worked)
        if candidates in (worked, ["label"]) and candidates:  # these names have other meanings too
            candidates += [name for name in present if _LIKE_AN_ANSWER.fullmatch(name)]
        elif not survey.answers_differ and len({present[name] for name in candidates}) == 1:
            return candidates[:1]
        if len(candidates) > 1 and self.needs_prompt:  # an environment may not read it at all
            problem = f"the reference answer could be any of {candidates}; choose with data.answer_key"
            raise BadRow(problem, max(present[name] for name in candidates))
        return [*candidates, *worked] if candidates == ["label"] else candidates or [None]

    def _renamed(self, names: tuple[str, ...]) -> list[str]:
        """The columns that we read may be in any case. Others stay as the file has them."""
        renamed = [self._spellings.get(name.strip().lower(), name) for name in names]
        if len(set(renamed)) < len(renamed):
            raise BadRow(f"two of the columns {list(names)} differ only in case")
        return renamed


def is_empty(value: Any) -> bool:
    """NaN is, too: pandas writes it for a missing value."""
    return not value.strip() if isinstance(value, str) else value is None or value == [] or value != value
