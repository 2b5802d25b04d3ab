"""The input and the output of a reward function. They are plain values, so that a grader imports little."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from megarl.chat.reasoning import after_thinking


@dataclass(frozen=True)
class Attempt:
    """An episode as the reward functions see it."""

    row: dict[str, Any]
    messages: list[dict[str, Any]]  # the prompt
    # The last reply. If the prompt opened `<think>` and the reply never closes it, the tag is prepended.
    response: str
    token_ids: list[int] = field(default_factory=list)  # of that reply
    continuation: list[dict[str, Any]] = field(default_factory=list)  # all messages after the prompt
    source: str = ""
    conversational: bool = True  # the file gave messages, not a string
    as_written: dict[str, Any] = field(default_factory=dict)  # the file's values, where `row` differs
    parsed: list[dict[str, Any]] | None = None  # `continuation` with tool calls parsed, where TRL does so
    max_new_tokens: int = 512
    steps_done: int = 0
    steps: int = 0

    @property
    def transcript(self) -> list[dict[str, Any]]:
        return [*self.messages, *self.continuation]

    @property
    def spoken(self) -> str:
        """The reply without its reasoning. It is empty if the reasoning never ends."""
        return after_thinking(self.response)

    @property
    def prompt(self) -> Any:
        """The prompt in the form that the data file has: messages, or a string without any images."""
        if self.conversational or not self.messages:
            return self.messages
        content = self.messages[-1]["content"]
        return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


@dataclass(frozen=True)
class Verdict:
    """The result of one reward function for one episode."""

    score: float | None  # None is unscorable
    abstains: bool = False  # a TRL function that does not apply to this row
    metrics: Mapping[str, float] = field(default_factory=dict)  # returned beside the score
    logged: Mapping[str, float] = field(default_factory=dict)  # through TRL's `log_metric`
    notes: Mapping[str, str] = field(default_factory=dict)  # text beside the score, for the trajectories

    @classmethod
    def of(cls, result: Any, name: str) -> "Verdict":
        """Reads the result of the function `name`: a number, None, or a dict with `score`."""
        if isinstance(result, Mapping) and "score" not in result:
            raise TypeError(f"{name} returned a dict without 'score': {list(result)}")
        extras = dict(result) if isinstance(result, Mapping) else {"score": result}
        score = extras.pop("score")
        if score is not None and as_number(score) is None:
            raise TypeError(f"{name} must return a number, a dict with 'score', or None, not {score!r}")
        notes = {str(key): str(value) for key, value in extras.items() if isinstance(value, str)}
        finite = finite_numbers({"score": score}).get("score")
        return cls(finite, metrics=finite_numbers(extras), notes=notes)


def as_number(value: Any) -> float | None:
    try:
        return None if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError):
        return None


def finite_numbers(values: Mapping[Any, Any]) -> dict[str, float]:
    numbers = {str(name): as_number(value) for name, value in values.items()}
    return {name: number for name, number in numbers.items() if number is not None and math.isfinite(number)}
