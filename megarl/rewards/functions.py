"""Loads and calls the user's and the built-in reward functions, inside a grader process."""

import asyncio
import difflib
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from megarl.config.reward import RewardConfig
from megarl.errors import UserError
from megarl.plugins import accepted_keywords, check_signature, load_plugin
from megarl.rewards.builtin import exact_match, follows_format, overlong_penalty
from megarl.rewards.code.reward import CodeReward
from megarl.rewards.judge import GroupJudge, Judge
from megarl.rewards.maths import grade_answer
from megarl.rewards.signatures import Traits, UserReward
from megarl.rollout.attempt import Attempt, Verdict

SHAPING = ("format", "overlong")
"""The built-in shaping rewards, which do not measure correctness."""


@dataclass(frozen=True)
class Function:
    """Identifies a reward function."""

    spec: str  # as the configuration names it
    is_group_fn: bool = False


@dataclass(frozen=True)
class _BuiltIn:
    """Gives a built-in reward, which takes `Attempt`s directly, the interface of `UserReward`."""

    name: str
    function: Callable[..., Any]
    traits: Traits

    def begin(self, attempts: Sequence[Attempt]) -> tuple[Any, Callable[[Any], list[Verdict]]]:
        if self.traits.takes_groups:
            return self.function(attempts), lambda results: [Verdict.of(each, self.name) for each in results]
        return self.function(*attempts), lambda result: [Verdict.of(result, self.name)]


class Functions:
    """The loaded reward functions of one grader process."""

    def __init__(self, config: RewardConfig, keys: dict[Function, str]) -> None:
        """`keys` maps each function to the configuration key that names it."""
        self._config, self._used_args, self._named_args = config, set[str](), set[str]()
        self._runner = asyncio.Runner()  # one loop for all calls, as a user's clients may be bound to it
        self._rewards = {function: self._load(function, key) for function, key in keys.items()}
        if unused := sorted(config.args.keys() - self._used_args):
            raise UserError(f"reward.args.{unused[0]}: no reward function or class takes this argument")
        self._unnamed_args = sorted(config.args.keys() - self._named_args)
        for name in self._unnamed_args:
            if meant := difflib.get_close_matches(name, self._named_args - config.args.keys(), 1, 0.8):
                raise UserError(f"reward.args.{name} would go to a **kwargs. Did you mean {meant[0]}?")

    def describe(self) -> tuple[dict[Function, Traits], list[str]]:
        """The traits, and the `reward.args` that only a `**kwargs` accepts, where a typo goes unnoticed."""
        return {function: reward.traits for function, reward in self._rewards.items()}, self._unnamed_args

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

    def _load(self, function: Function, key: str) -> UserReward | _BuiltIn:
        args, spec = self._config.args, function.spec
        simple = {} if function.is_group_fn else self._simple_functions()
        classes = {"judge": GroupJudge} if function.is_group_fn else {"judge": Judge, "code": CodeReward}
        plugin = load_plugin(spec, key, {**simple, **classes})
        if spec == "math":
            grade_answer("0", {"answer": "0"})  # loads SymPy before any deadline runs
        if spec in simple:
            needs_reference = spec in ("math", "exact_match")
            traits = Traits(is_limited=False, times_itself=spec == "math", needs_reference=needs_reference)
            return _BuiltIn(spec, plugin, traits)
        if spec in classes:
            self._used_args |= set(keywords := accepted_keywords(plugin, args))
            self._named_args |= set(keywords)
            traits = Traits(function.is_group_fn, is_async=spec == "judge", times_itself=spec == "code")
            return _BuiltIn(spec, plugin(**keywords), traits)
        name = f"{key}: {spec}"
        if inspect.isclass(plugin):  # it is instantiated once
            keywords = self._take_args(plugin)
            check_signature(plugin, f"reward.args do not fit {name}", **keywords)
            if not callable(plugin := plugin(**keywords)):
                raise UserError(f"{name} needs a method __call__(response, row)")
        return UserReward(plugin, name, self._take_args(plugin), function.is_group_fn)

    def _take_args(self, plugin: Callable[..., Any]) -> dict[str, Any]:
        """The `reward.args` that a user's function or class accepts, which then count as used."""
        keywords = accepted_keywords(plugin, self._config.args)
        self._used_args |= set(keywords)
        self._named_args |= set(inspect.signature(plugin).parameters)
        return keywords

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
