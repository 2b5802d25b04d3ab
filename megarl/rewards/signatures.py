"""Calls a user's reward function in the way that its signature asks: ours, verl's or TRL's."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from enum import Enum, auto
from statistics import fmean
from types import SimpleNamespace
from typing import Any

from megarl.errors import UserError
from megarl.plugins import accepted_keywords
from megarl.rewards.attempt import Attempt, Verdict, finite_numbers


class Style(Enum):
    OURS = auto()  # (response, row)
    GROUP = auto()  # (responses, row)
    VERL = auto()  # by keyword
    VERL_POSITIONAL = auto()
    VERL_GRADER = auto()  # (output, ground_truth), as for single data sets
    VERL_BATCH = auto()
    TRL = auto()


class WrongLength(TypeError):
    def __init__(self, name: str, wanted: int, results: Any) -> None:
        super().__init__(
            f"{name} must return a list of {wanted}, one for each completion, not {results!r:.200}"
        )
        self.got_one = _is_list(results) and len(results) == 1


class UserReward:
    def __init__(self, plugin: Any, name: str, args: Mapping[str, Any], is_group_fn: bool) -> None:
        """A class is made once, with the `args` that it takes. `name` is blamed in errors."""
        self._name, self.used_args = name, set()
        self.named_args = set(inspect.signature(plugin).parameters)
        if inspect.isclass(plugin):
            self.used_args |= set(taken := accepted_keywords(plugin, args))
            try:
                inspect.signature(plugin).bind(**taken)
            except TypeError as error:
                raise UserError(f"reward.args do not fit {name}: {error}") from error
            plugin = plugin(**taken)
            if not callable(plugin):
                raise UserError(f"{name} needs a method __call__(response, row)")
        self._function: Callable[..., Any] = plugin
        self._args = accepted_keywords(plugin, args)
        self.used_args |= set(self._args)
        self.is_async = any(map(inspect.iscoroutinefunction, (plugin, type(plugin).__call__)))
        signature = inspect.signature(plugin)
        self.named_args |= set(signature.parameters)
        self._transcript_names = {"messages", "transcripts"} & signature.parameters.keys()
        by_keyword = {*self._transcript_names, *args}
        others = [each for each in signature.parameters.values() if each.name not in by_keyword]
        self._positional = [each for each in others if each.kind <= each.POSITIONAL_OR_KEYWORD]
        self.style = self._choose_style(signature.replace(parameters=others), is_group_fn)

    @property
    def takes_groups(self) -> bool:
        return self.style in (Style.GROUP, Style.VERL_BATCH, Style.TRL)

    def begin(self, attempts: Sequence[Attempt]) -> tuple[Any, Callable[[Any], list[Verdict]]]:
        """Calls it. Returns the result, which may be awaitable, and a function that reads the result."""
        if self.style is Style.TRL:
            log = _TrlLog()
            result = self._by_keyword(self._transcripts(attempts) | _trl_arguments(attempts) | log.arguments)
            return result, lambda results: log.add_to(self._read_all(results, attempts))
        if self.takes_groups:
            return self._call_on_group(attempts), lambda results: self._read_all(results, attempts)
        (attempt,) = attempts
        return self._call_on_one(attempt), lambda result: [Verdict.of(result, self._name)]

    def _choose_style(self, signature: inspect.Signature, is_group_fn: bool) -> Style:
        names = list(signature.parameters)
        if "completions" in names or "completion_ids" in names:
            return Style.TRL
        if "solution_strs" in names:
            return Style.VERL_BATCH
        if not is_group_fn:
            if "solution_str" in names:
                return Style.VERL
            if names[1:2] == ["ground_truth"]:
                return Style.VERL_GRADER
            if sum(each.default is each.empty for each in self._positional) in (3, 4):
                return Style.VERL_POSITIONAL
        try:
            signature.bind("response", {})
        except TypeError as error:
            ours = "(responses, row)" if is_group_fn else "(response, row)"
            raise UserError(
                f"{self._name} takes {inspect.signature(self._function)}. It should take {ours}, verl's "
                "(data_source, solution_str, ground_truth, extra_info) or TRL's (prompts, completions, "
                f"**columns), and beside those only what reward.args gives ({error})"
            ) from None
        return Style.GROUP if is_group_fn else Style.OURS

    def _call_on_one(self, attempt: Attempt) -> Any:
        keywords = dict.fromkeys(self._transcript_names, attempt.transcript)
        verl = _verl_arguments(attempt)
        if self.style is Style.VERL:
            return self._by_keyword(verl | keywords)
        if self.style is Style.VERL_POSITIONAL:
            return self._by_position(list(verl.values())[: len(self._positional)], keywords)
        second = verl["ground_truth"] if self.style is Style.VERL_GRADER else attempt.row
        return self._by_position([attempt.response, second], keywords)

    def _call_on_group(self, attempts: Sequence[Attempt]) -> Any:
        keywords = self._transcripts(attempts)
        if self.style is Style.GROUP:
            return self._by_position([[attempt.response for attempt in attempts], attempts[0].row], keywords)
        each = list(map(_verl_arguments, attempts))
        lists = {f"{name}s": [arguments[name] for arguments in each] for name in each[0]}
        return self._by_keyword(lists | keywords)

    def _transcripts(self, attempts: Sequence[Attempt]) -> dict[str, Any]:
        return {name: [attempt.transcript for attempt in attempts] for name in self._transcript_names}

    def _by_keyword(self, offered: Mapping[str, Any]) -> Any:
        return self._function(**accepted_keywords(self._function, offered) | self._args)

    def _by_position(self, values: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        """By name where it can, since a keyword parameter may stand between the others."""
        named = [each.name for each in self._positional if each.kind is each.POSITIONAL_OR_KEYWORD]
        if (keywords or self._args) and len(named) == len(self._positional) >= len(values):
            return self._function(**dict(zip(named, values, strict=False)), **keywords, **self._args)
        return self._function(*values, **keywords, **self._args)

    def _read_all(self, results: Any, attempts: Sequence[Attempt]) -> list[Verdict]:
        if not _is_list(results) or len(results) != len(attempts):
            raise WrongLength(self._name, len(attempts), results)
        may_abstain = self.style is Style.TRL
        return [
            Verdict(None, abstains=True) if result is None and may_abstain else Verdict.of(result, self._name)
            for result in results
        ]


class _TrlLog:
    """What a function passes to TRL's `log_metric` and `log_extra` during one call."""

    def __init__(self) -> None:
        self._metrics: dict[str, list[float]] = defaultdict(list)
        self._columns: dict[str, list[Any]] = {}
        self.arguments = {"log_metric": self._log_metric, "log_extra": self._log_extra}

    def add_to(self, verdicts: Sequence[Verdict]) -> list[Verdict]:
        if wrong := [name for name, values in self._columns.items() if len(values) != len(verdicts)]:
            raise TypeError(f"log_extra needs one value of {wrong[0]} for each completion")
        logged = finite_numbers({name: fmean(values) for name, values in self._metrics.items()})
        notes = [
            {name: str(values[n]) for name, values in self._columns.items()} for n in range(len(verdicts))
        ]
        return [
            replace(verdict, logged=logged, notes={**verdict.notes, **own})
            for verdict, own in zip(verdicts, notes, strict=True)
        ]

    def _log_metric(self, name: str, value: float) -> None:
        self._metrics[name].append(float(value))

    def _log_extra(self, column: str, values: Sequence[Any]) -> None:
        self._columns[column] = list(values)


def _is_list(results: Any) -> bool:
    """A tuple, an array or a tensor will do."""
    return hasattr(results, "__len__") and not isinstance(results, str | Mapping)


def _verl_arguments(attempt: Attempt) -> dict[str, Any]:
    nested = attempt.row.get("reward_model")
    truth = nested.get("ground_truth") if isinstance(nested, dict) else None
    return {
        "data_source": attempt.source,
        "solution_str": attempt.response,
        "ground_truth": attempt.row.get("answer") if truth is None else truth,
        "extra_info": attempt.row.get("extra_info") or {},
    }


def _trl_arguments(attempts: Sequence[Attempt]) -> dict[str, Any]:
    """A list for each column, as the files have it."""
    each = list(map(_trl_columns, attempts))
    first = attempts[0]
    state = SimpleNamespace(global_step=first.steps_done, max_steps=first.steps)
    return {name: [columns[name] for columns in each] for name in each[0]} | {"trainer_state": state}


def _trl_columns(attempt: Attempt) -> dict[str, Any]:
    columns = {name: value for name, value in (attempt.row | attempt.as_written).items() if name != "prompt"}
    if attempt.conversational:
        columns |= {"prompts": attempt.messages, "completions": attempt.continuation}
    else:
        columns |= {"prompts": attempt.messages[-1]["content"], "completions": attempt.response}
    return columns | {"completion_ids": attempt.token_ids}
