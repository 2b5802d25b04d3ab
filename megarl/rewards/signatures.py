"""Calls a reward function in the way that its signature asks: ours, verl's or TRL's."""

import asyncio
import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from megarl.errors import UserError
from megarl.plugins import accepted_keywords, load_plugin
from megarl.rewards.builtin import exact_match, follows_format, overlong_penalty
from megarl.rewards.config import RewardConfig
from megarl.rewards.maths import math_answer


@dataclass(frozen=True)
class Attempt:
    """What is graded. Plain values only, so that a worker imports nothing heavy."""

    row: dict[str, Any]
    messages: list[dict[str, Any]]
    source: str
    conversational: bool
    as_written: dict[str, Any]
    response: str
    token_ids: list[int]


@dataclass(frozen=True)
class Grade:
    score: float | None
    metrics: Mapping[str, float] = field(default_factory=dict)
    abstained: frozenset[str] = frozenset()  # TRL rewards that said that they do not apply
    function_rewards: Mapping[str, float] = field(default_factory=dict)  # before their weights


@dataclass(frozen=True)
class _Part:
    name: str
    weight: float
    call: Callable[[Attempt], Any]
    is_trl: bool


class Rewards:
    """The configured rewards, weighted and summed."""

    def __init__(self, config: RewardConfig, max_new_tokens: int) -> None:
        buffer = config.overlong_buffer or max(1, max_new_tokens // 5)
        built_ins: dict[str, Callable[[Attempt], Any]] = {
            "math": lambda attempt: math_answer(attempt.response, attempt.row),
            "exact_match": lambda attempt: exact_match(attempt.response, attempt.row),
            "format": lambda attempt: follows_format(attempt.response, config.format_pattern),
            "overlong": lambda attempt: overlong_penalty(len(attempt.token_ids), max_new_tokens, buffer),
        }
        self._parts: list[_Part] = []
        self.any_async = False
        self._runner = asyncio.Runner()  # one loop for all calls, to which a user's clients may be bound
        if "math" in config.fn:
            math_answer("0", {"answer": "0"})  # loads SymPy before any deadline runs
        for spec, weight in zip(config.fn, config.weights or [1.0] * len(config.fn), strict=True):
            function = load_plugin(spec, "reward.fn", built_ins)
            self.any_async |= inspect.iscoroutinefunction(function)
            call, is_trl = (function, False) if spec in built_ins else _adapt(function, spec)
            name = spec.rpartition(":")[2]
            if name in (part.name for part in self._parts):
                name = f"{name}_{len(self._parts) + 1}"
            self._parts.append(_Part(name, weight, call, is_trl))

    def grade(self, attempt: Attempt) -> Grade:
        metrics: dict[str, float] = {}
        scores: dict[str, float] = {}
        total, abstained = 0.0, set()
        several = len(self._parts) > 1
        for part in self._parts:
            result = part.call(attempt)
            if inspect.isawaitable(result):
                result = self._runner.run(_wait_for(result))
            if part.is_trl:
                result = _only(result, part.name)
                if result is None:
                    abstained.add(part.name)
                    continue
            score, extras = _read_result(result, part.name)
            if score is None or not math.isfinite(score):
                return Grade(None)
            total += part.weight * score
            scores[part.name] = score
            if several:
                metrics |= {part.name: score} | {f"{part.name}/{key}": value for key, value in extras.items()}
            else:
                metrics |= extras
        # Rewards are stored in fp32, where a larger one would be infinite.
        usable = len(abstained) < len(self._parts) and abs(total) < 1e30
        return Grade(total, metrics, frozenset(abstained), scores) if usable else Grade(None)


async def _wait_for(awaitable: Any) -> Any:
    return await awaitable


def _adapt(function: Callable[..., Any], spec: str) -> tuple[Callable[[Attempt], Any], bool]:
    signature = inspect.signature(function)
    names = list(signature.parameters)
    positional = [
        p for p in signature.parameters.values() if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
    ]
    if "completions" in names or "completion_ids" in names:
        return lambda attempt: function(**accepted_keywords(function, _trl_arguments(attempt))), True
    if "solution_str" in names:
        return lambda attempt: function(**accepted_keywords(function, _verl_arguments(attempt))), False
    if names[1:2] == ["ground_truth"]:  # verl's graders for single data sets
        return lambda attempt: function(attempt.response, _verl_arguments(attempt)["ground_truth"]), False
    if sum(parameter.default is parameter.empty for parameter in positional) in (3, 4):
        return lambda attempt: function(*list(_verl_arguments(attempt).values())[: len(positional)]), False
    try:
        signature.bind("response", {})
    except TypeError:
        raise UserError(
            f"reward.fn: {spec} takes {signature}. It should take (response, row), verl's (data_source, "
            "solution_str, ground_truth, extra_info) or TRL's (prompts, completions, **columns)"
        ) from None
    return lambda attempt: function(attempt.response, attempt.row), False


def _verl_arguments(attempt: Attempt) -> dict[str, Any]:
    nested = attempt.row.get("reward_model")
    truth = nested.get("ground_truth") if isinstance(nested, dict) else None
    return {
        "data_source": attempt.source,
        "solution_str": attempt.response,
        "ground_truth": attempt.row.get("answer") if truth is None else truth,
        "extra_info": attempt.row.get("extra_info") or {},
    }


def _trl_arguments(attempt: Attempt) -> dict[str, Any]:
    """A batch of one, with the columns as the files have them."""
    columns = {name: value for name, value in (attempt.row | attempt.as_written).items() if name != "prompt"}
    if attempt.conversational:
        columns |= {
            "prompts": attempt.messages,
            "completions": [{"role": "assistant", "content": attempt.response}],
        }
    else:
        columns |= {"prompts": attempt.messages[-1]["content"], "completions": attempt.response}
    return {name: [value] for name, value in (columns | {"completion_ids": attempt.token_ids}).items()}


def _only(results: Any, name: str) -> Any:
    if isinstance(results, str | Mapping) or not hasattr(results, "__len__") or len(results) != 1:
        raise TypeError(f"{name} must return a list with one reward for each completion, not {results!r}")
    return results[0]


def _read_result(result: Any, name: str) -> tuple[float | None, dict[str, float]]:
    if isinstance(result, Mapping) and "score" not in result:
        raise TypeError(f"{name} returned a dict without 'score': {list(result)}")
    extras = dict(result) if isinstance(result, Mapping) else {"score": result}
    score = extras.pop("score")
    if score is not None and _number(score) is None:
        raise TypeError(f"{name} must return a number, a dict with 'score', or None, not {score!r}")
    numbers = {str(key): _number(value) for key, value in extras.items()}  # verl's often include text
    return _number(score), {key: n for key, n in numbers.items() if n is not None and math.isfinite(n)}


def _number(value: Any) -> float | None:
    try:
        return None if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError):
        return None
