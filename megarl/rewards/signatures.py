"""Calls a user's reward function in the convention that its signature implies: megarl's, verl's or TRL's."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from statistics import fmean
from types import SimpleNamespace
from typing import Any

from megarl.plugins import accepted_keywords
from megarl.rewards.binding import Binder
from megarl.rollout.attempt import Attempt, Verdict, finite_numbers


class Style(Enum):
    """A reward function's calling convention."""

    OURS = auto()  # (response, row), or other names that `Binder` knows
    GROUP = auto()  # like OURS, with `responses`
    VERL = auto()  # by keyword
    VERL_BATCH = auto()
    TRL = auto()


@dataclass(frozen=True)
class Traits:
    """How the grader must call a reward function."""

    takes_groups: bool = False
    is_async: bool = False
    timed_by_episode: bool = False  # a group's timeout is `reward.timeout` times its episodes
    needs_reference: bool = False  # reads the row's answer
    is_limited: bool = True  # counts towards `reward.max_concurrency`
    times_itself: bool = False  # sets its own deadline for the model's text, and scores 0 past it


class UserReward:
    """A user's reward function or callable object, adapted to take `Attempt`s and return `Verdict`s."""

    def __init__(self, plugin: Any, name: str, args: Mapping[str, Any], is_group_fn: bool) -> None:
        """`args` are the `reward.args` that `plugin` accepts. Errors call the reward `name`."""
        self._function, self._name, self._args = plugin, name, args
        is_async = any(map(inspect.iscoroutinefunction, (plugin, type(plugin).__call__)))
        signature = inspect.signature(plugin)
        self._transcript_names = {"messages", "transcripts"} & signature.parameters.keys()
        self.style = _choose_style(signature.parameters.keys() - args.keys(), is_group_fn)
        self._binder = Binder(signature, self._args, "responses" if is_group_fn else "response", name)
        takes_groups = self.style in (Style.GROUP, Style.VERL_BATCH, Style.TRL)
        timed_by_episode = takes_groups and not is_group_fn
        self.traits = Traits(takes_groups, is_async, timed_by_episode, _reads_reference(plugin))

    def begin(self, attempts: Sequence[Attempt]) -> tuple[Any, Callable[[Any], list[Verdict]]]:
        """Calls the reward. Returns its result, maybe awaitable, and a function that makes verdicts of it."""
        if self.style is Style.TRL:
            log = _TrlLog()
            result = self._by_keyword(self._transcripts(attempts) | _trl_arguments(attempts) | log.arguments)
            return result, lambda results: log.add_to(self._read_all(results, attempts))
        if self.style is Style.VERL_BATCH:
            rows = list(map(_verl_arguments, attempts))
            lists = {f"{name}s": [row[name] for row in rows] for name in rows[0]}
            result = self._by_keyword(lists | self._transcripts(attempts))
        elif self.style is Style.VERL:
            (attempt,) = attempts
            transcripts = dict.fromkeys(self._transcript_names, attempt.transcript)
            result = self._by_keyword(_verl_arguments(attempt) | transcripts)
        else:
            result = self._bind(attempts)()
        if self.traits.takes_groups:
            return result, lambda results: self._read_all(results, attempts)
        return result, lambda returned: [Verdict.of(returned, self._name)]

    def check_columns(self, attempt: Attempt) -> None:
        """Raises `UserError` if a row like this one leaves a parameter without a value."""
        if self.style in (Style.OURS, Style.GROUP):
            self._bind([attempt])

    def _bind(self, attempts: Sequence[Attempt]) -> Callable[[], Any]:
        first = attempts[0]
        offered = {**first.as_written, **first.row, "row": first.row, "prompt": first.prompt}
        if self.style is Style.GROUP:
            offered |= self._transcripts(attempts) | {"responses": [attempt.response for attempt in attempts]}
        else:
            offered |= _verl_arguments(first) | dict.fromkeys(self._transcript_names, first.transcript)
            offered["response"] = first.response
        return self._binder.bind(self._function, offered)

    def _transcripts(self, attempts: Sequence[Attempt]) -> dict[str, Any]:
        return {name: [attempt.transcript for attempt in attempts] for name in self._transcript_names}

    def _by_keyword(self, offered: Mapping[str, Any]) -> Any:
        return self._function(**accepted_keywords(self._function, offered) | dict(self._args))

    def _read_all(self, results: Any, attempts: Sequence[Attempt]) -> list[Verdict]:
        is_sequence = hasattr(results, "__len__") and not isinstance(results, str | Mapping)  # or a tensor
        if not is_sequence or len(results) != len(attempts):
            expected = f"a list of {len(attempts)}, one for each completion"
            raise TypeError(f"{self._name} must return {expected}, not {results!r:.200}")
        may_abstain = self.style is Style.TRL
        return [
            Verdict(None, abstains=True) if result is None and may_abstain else Verdict.of(result, self._name)
            for result in results
        ]


def _choose_style(names: Collection[str], is_group_fn: bool) -> Style:
    if "completions" in names or "completion_ids" in names:
        return Style.TRL
    if "solution_strs" in names:
        return Style.VERL_BATCH
    if is_group_fn:
        return Style.GROUP
    return Style.VERL if "solution_str" in names else Style.OURS


def _reads_reference(reward: Callable[..., Any]) -> bool:
    """Whether the reward's parameters or string constants mention the reference answer."""
    function = inspect.unwrap(reward)
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    names = {*inspect.signature(reward).parameters, *(code.co_consts if code else ())}
    return not names.isdisjoint({"answer", "ground_truth", "ground_truths"})


class _TrlLog:
    """Collects what a function passes to TRL's `log_metric` and `log_extra` during one call."""

    def __init__(self) -> None:
        self._metrics: dict[str, list[float]] = defaultdict(list)
        self._columns: dict[str, list[Any]] = {}
        self.arguments = {"log_metric": self._log_metric, "log_extra": self._log_extra}

    def add_to(self, verdicts: Sequence[Verdict]) -> list[Verdict]:
        if wrong := [name for name, values in self._columns.items() if len(values) != len(verdicts)]:
            raise TypeError(f"log_extra needs one value of {wrong[0]} for each completion")
        logged = finite_numbers({name: fmean(values) for name, values in self._metrics.items()})
        annotated = []
        for index, verdict in enumerate(verdicts):
            notes = {name: str(values[index]) for name, values in self._columns.items()}
            annotated.append(replace(verdict, logged=logged, notes={**verdict.notes, **notes}))
        return annotated

    def _log_metric(self, name: str, value: float) -> None:
        self._metrics[name].append(float(value))

    def _log_extra(self, column: str, values: Sequence[Any]) -> None:
        self._columns[column] = list(values)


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
    """TRL's keyword arguments: a list for each column, with the values as the data file has them."""
    rows = list(map(_trl_columns, attempts))
    state = SimpleNamespace(global_step=attempts[0].steps_done, max_steps=attempts[0].steps)
    return {name: [columns[name] for columns in rows] for name in rows[0]} | {"trainer_state": state}


def _trl_columns(attempt: Attempt) -> dict[str, Any]:
    columns = {name: value for name, value in (attempt.row | attempt.as_written).items() if name != "prompt"}
    completion = (attempt.parsed or attempt.continuation) if attempt.conversational else attempt.response
    return dict(columns, prompts=attempt.prompt, completions=completion, completion_ids=attempt.token_ids)
