"""Which of a file's columns hold the prompt and the reference answer. The choice holds for all its rows."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from megarl.data.config import DataConfig
from megarl.data.limits import BadRow

_PROMPTS = ("prompt", "messages", "question", "problem", "instruction", "input")
_SURE_ANSWERS = ("answer", "reward_model.ground_truth")
_LIKELY_ANSWERS = ("label", "ground_truth", "final_answer", "expected_answer")
_WORKED_ANSWER = "solution"
_ANSWERS = (*_SURE_ANSWERS, *_LIKELY_ANSWERS, _WORKED_ANSWER)
_LIKE_AN_ANSWER = re.compile(r"(?i)(?:.*[ _-])?(?:answers?|target|gold)|finalanswer|ground[ -]?truth")
NESTED = ("reward_model", "extra_info")  # verl's; a CSV holds them as text
_OTHERS = (*NESTED, "data_source", "tools", "chat_template_kwargs")


@dataclass(frozen=True)
class Choice:
    prompt: str | None  # None only for an environment
    answer: str | None
    rivals: tuple[str, ...] = ()  # beside a column named `answer`, others that may be meant


class KnownNames:
    def __init__(self, config: DataConfig, needs_prompt: bool = True) -> None:
        """An environment makes its own prompts, so its rows may hold anything."""
        self._answer_key, self.needs_prompt = config.answer_key, needs_prompt
        self._prompts = (config.prompt_key,) if config.prompt_key else _PROMPTS
        known = (*_ANSWERS, *_OTHERS, *self._prompts, *filter(None, [config.answer_key]))
        self._spellings = {name.lower(): name for name in known}
        self.renamed = lru_cache(64)(self._renamed)

    def is_known(self, name: str) -> bool:
        return name.lower() in self._spellings

    def is_prompt(self, name: str) -> bool:
        return self._spellings.get(name.lower()) in self._prompts

    def choose(self, rows: Iterable[tuple[int, Any]]) -> Choice:
        """From all of a file's rows, each after its number."""
        present: dict[str, int] = {}  # where each column first stands
        filled: dict[str, int] = {}  # where each prompt column first holds a prompt
        for number, raw in rows:
            try:
                if not isinstance(raw, dict):
                    raise BadRow(f"expected an object with named fields, not {str(raw)[:40]!r}")
                row = dict(zip(self.renamed(tuple(raw)), raw.values(), strict=True))
            except BadRow as bad:
                raise BadRow(str(bad), number) from bad
            for name, value in row.items():
                present.setdefault(name, number)
                is_usable = self.needs_prompt or isinstance(value, str | list)
                if name in self._prompts and is_usable and not is_empty(value):
                    filled.setdefault(name, number)
            if isinstance(nested := row.get("reward_model"), dict | str) and "ground_truth" in nested:
                present.setdefault("reward_model.ground_truth", number)
        if not present:
            return Choice(None, None)
        prompt, answer = self._choose_prompt(present, filled), self._choose_answer(present)
        rivals = [name for name in _LIKELY_ANSWERS[1:] if name in present]
        return Choice(prompt, answer, tuple(rivals) if answer == "answer" and not self._answer_key else ())

    def _choose_prompt(self, present: dict[str, int], filled: dict[str, int]) -> str | None:
        if "prompt" in filled or len(filled) == 1:
            return "prompt" if "prompt" in filled else next(iter(filled))
        if filled:
            raise BadRow(
                f"the prompt could be any of {list(filled)}; choose with data.prompt_key",
                max(filled.values()),
            )
        if not self.needs_prompt:
            return None
        if empty := [name for name in self._prompts if name in present]:
            return empty[0]
        problem = (
            f"no column {self._prompts[0]!r} among {list(present)}; name the prompt's in data.prompt_key"
        )
        raise BadRow(problem, min(present.values()))

    def _choose_answer(self, present: dict[str, int]) -> str | None:
        if key := self._answer_key:
            if key not in present and key.partition(".")[0] not in present:
                raise BadRow(
                    f"no column {key!r} (data.answer_key) among {list(present)}", min(present.values())
                )
            return key
        if sure := [name for name in _SURE_ANSWERS if name in present]:
            return sure[0]
        candidates = [name for name in _LIKELY_ANSWERS if name in present]
        if not candidates and _WORKED_ANSWER in present:
            candidates = [_WORKED_ANSWER]
        if candidates in ([_WORKED_ANSWER], ["label"]):  # these names have other meanings too
            candidates += [name for name in present if _LIKE_AN_ANSWER.fullmatch(name)]
        if len(candidates) > 1:
            problem = f"the reference answer could be any of {candidates}; choose with data.answer_key"
            raise BadRow(problem, max(present[name] for name in candidates))
        return candidates[0] if candidates else None

    def _renamed(self, names: tuple[str, ...]) -> list[str]:
        """The columns that we read may be in any case. Others stay as the file has them."""
        renamed = [self._spellings.get(name.strip().lower(), name) for name in names]
        if len(set(renamed)) < len(renamed):
            raise BadRow(f"two of the columns {list(names)} differ only in case")
        return renamed


def is_empty(value: Any) -> bool:
    return not value.strip() if isinstance(value, str) else value is None or value == []
