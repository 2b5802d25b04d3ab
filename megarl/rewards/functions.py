"""Loads and calls the user's and the built-in reward functions, inside a grader process."""

import asyncio
import difflib
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from megarl.config.reward import RewardConfig
from megarl.errors import UserError
from megarl.plugins import accepted_keywords, load_plugin
from megarl.rewards.builtin import exact_match, follows_format, overlong_penalty
from megarl.rewards.code.reward import CodeReward
from megarl.rewards.judge import GroupJudge, Judge
from megarl.rewards.maths import grade_answer
from megarl.rewards.signatures import UserReward
from megarl.rollout.attempt import Attempt, Verdict

_NEED_REFERENCE = ("math", "exact_match")
SHAPING = ("format", "overlong")
"""The built-in shaping rewards, which do not measure correctness."""


@dataclass(frozen=True)
class Function:
    """Identifies a reward function."""

    spec: str  # as the configuration names it
    is_group_fn: bool = False

    @property
    def is_built_in(self) -> bool:
        return ":" not in self.spec


@dataclass(frozen=True)
class Traits:
    """How the grader must call a reward function."""

    takes_groups: bool = False
    is_async: bool = False
    is_limited: bool = True  # counts towards `reward.max_concurrency`
    timed_by_episode: bool = False  # a group's timeout is `reward.timeout` times its episodes
    needs_reference: bool = False  # reads the row's answer
    times_itself: bool = False  # sets its own deadline for the model's text, and scores 0 past it


class _BuiltIn:
    """Gives a built-in reward, which takes `Attempt`s directly, the interface of `UserReward`."""

    def __init__(self, name: str, function: Callable[..., Any], takes_groups: bool) -> None:
        self._name, self._function, self._takes_groups = name, function, takes_groups

    def begin(self, attempts: Sequence[Attempt]) -> tuple[Any, Callable[[Any], list[Verdict]]]:
        read = partial(Verdict.of, name=self._name)
        if self._takes_groups:
            return self._function(attempts), lambda results: list(map(read, results))
        return self._function(*attempts), lambda result: [read(result)]


class Functions:
    """The loaded reward functions of one grader process."""

    def __init__(self, config: RewardConfig, keys: dict[Function, str]) -> None:
        """`keys` maps each function to the configuration key that names it."""
        self._config, self._used_args, self._named_args = config, set[str](), set[str]()
        self._rewards: dict[Function, UserReward | _BuiltIn] = {}
        self._traits: dict[Function, Traits] = {}
        self._runner = asyncio.Runner()  # one loop for all calls, as a user's clients may be bound to it
        for function, key in keys.items():
            self._rewards[function], self._traits[function] = self._load(function, key)
        if unused := sorted(config.args.keys() - self._used_args):
            raise UserError(f"reward.args.{unused[0]}: no reward function or class takes this argument")
        for name in self.unnamed_args():
            if meant := difflib.get_close_matches(name, self._named_args - config.args.keys(), 1, 0.8):
                raise UserError(f"reward.args.{name} would go to a **kwargs. Did you mean {meant[0]}?")

    def traits(self) -> dict[Function, Traits]:
        return self._traits

    def unnamed_args(self) -> list[str]:
        """The `reward.args` that only a `**kwargs` accepts, so that a misspelling would go unnoticed."""
        return sorted(self._config.args.keys() - self._named_args)

    def check_columns(self, function: Function, attempt: Attempt) -> None:
        if isinstance(reward := self._rewards[function], UserReward):
            reward.check_columns(attempt)

    def grade(self, function: Function, attempts: Sequence[Attempt]) -> list[Verdict]:
        """Calls the function with no event loop running, so that it may start its own."""
        result, read = self._rewards[function].begin(attempts)
        return read(self._runner.run(_awaited(result)) if inspect.isawaitable(result) else result)

    async def grade_async(self, function: Function, attempts: Sequence[Attempt]) -> list[Verdict]:
        result, read = self._rewards[function].begin(attempts)
        return read(await result)

    def _load(self, function: Function, key: str) -> tuple[UserReward | _BuiltIn, Traits]:
        args, spec = self._config.args, function.spec
        simple = {} if function.is_group_fn else self._simple_functions()
        classes = {"judge": GroupJudge} if function.is_group_fn else {"judge": Judge, "code": CodeReward}
        plugin = load_plugin(spec, key, {**simple, **classes})
        if spec == "math":
            grade_answer("0", {"answer": "0"})  # loads SymPy before any deadline runs
        if spec in simple:
            return _BuiltIn(spec, plugin, takes_groups=False), Traits(
                is_limited=False, times_itself=spec == "math", needs_reference=spec in _NEED_REFERENCE
            )
        if spec in classes:
            self._used_args |= set(keywords := accepted_keywords(plugin, args))
            self._named_args |= set(keywords)
            traits = Traits(
                takes_groups=function.is_group_fn, is_async=spec == "judge", times_itself=spec == "code"
            )
            return _BuiltIn(spec, plugin(**keywords), function.is_group_fn), traits
        reward = UserReward(plugin, f"{key}: {spec}", args, function.is_group_fn)
        self._used_args |= reward.used_args
        self._named_args |= reward.named_args
        return reward, Traits(
            reward.takes_groups,
            reward.is_async,
            timed_by_episode=reward.takes_groups and not function.is_group_fn,
            needs_reference=reward.reads_reference,
        )

    def _simple_functions(self) -> dict[str, Callable[[Attempt], Any]]:
        def overlong(attempt: Attempt) -> float:
            buffer = self._config.overlong_buffer or max(1, attempt.max_new_tokens // 5)
            return overlong_penalty(len(attempt.token_ids), attempt.max_new_tokens, buffer)

        return {
            "math": lambda attempt: grade_answer(attempt.spoken, attempt.row),
            "exact_match": lambda attempt: exact_match(attempt.response, attempt.row),
            "format": lambda attempt: follows_format(attempt.response, self._config.format_pattern),
            "overlong": overlong,
        }


async def _awaited(awaitable: Any) -> Any:
    return await awaitable
