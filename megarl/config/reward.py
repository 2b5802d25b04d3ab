import math
import re
from collections.abc import Collection
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from megarl.config.keys import NOT_NEGATIVE, POSITIVE, Constraint, fixed_key, key, number_or
from megarl.errors import UserError

MODEL_NAME = "reward_model"  # of its score, in metrics


def function_name(spec: str, taken: Collection[str]) -> str:
    """A reward function's name in metrics, which differs from those that are `taken`."""
    name = spec.rpartition(":")[2]
    return f"{name}_{len(taken) + 1}" if name in taken else name


@dataclass
class RewardConfig:
    """The `reward` section: the reward functions, and the graders that run them."""

    fn: list[str] = fixed_key(
        [], "Reward function: a built-in name, `file.py:name` or `package.module:name`. A list is summed."
    )
    weights: list[float] = fixed_key([], "Weight of each function in `fn`. The default is 1.")
    group_fn: list[str] = fixed_key([], "Functions that score a whole group at once, added to `fn`'s score.")
    model: str | None = key(
        None, "Reward model: a sequence classifier, run on the generating ranks. Its score is added."
    )
    model_weight: float = fixed_key(
        1.0, "Weight of the reward model's score.", Constraint("finite", math.isfinite)
    )
    args: dict[str, Any] = fixed_key(
        {}, "Keyword arguments, passed to each reward function or class that accepts them."
    )
    timeout: float = key(60.0, "Time limit for one call to a reward function, in seconds.", POSITIVE)
    retries: int = key(3, "Retries, with backoff, after an exception or a timeout.", NOT_NEGATIVE)
    on_failure: str = fixed_key(
        "drop",
        "If grading fails on every try, `drop` the episode or give it this number as its score.",
        number_or("drop"),
    )
    max_concurrency: int | None = key(None, "Maximum concurrent reward calls over all ranks.", POSITIVE)
    workers: int | None = key(
        None,
        "Concurrent reward calls per replica. Default: 2 to 8 by core count; async calls unlimited.",
        POSITIVE,
    )
    format_pattern: str = fixed_key(
        r"(<think>)?((?!</?think>).)*</think>((?!</?think>).)+",
        "The regular expression that the `format` reward matches against the whole response.",
    )
    overlong_buffer: int | None = fixed_key(
        None,
        "The `overlong` penalty starts this many tokens before the limit. Default: a fifth of it.",
        POSITIVE,
    )

    @property
    def weights_by_name(self) -> dict[str, float]:
        """The weights of `fn`, `group_fn` and `model`, in that order."""
        weights: dict[str, float] = {}
        for spec, weight in zip_longest(
            [*self.fn, *self.group_fn], self.weights[: len(self.fn)], fillvalue=1.0
        ):
            weights[function_name(str(spec), weights)] = float(weight)
        return weights | ({function_name(MODEL_NAME, weights): self.model_weight} if self.model else {})

    def validate(self) -> None:
        if self.model_weight != 1 and not self.model:
            raise UserError("reward.model_weight does nothing without reward.model")
        count = len(self.fn)
        if self.weights and not (len(self.weights) == count and all(map(math.isfinite, self.weights))):
            raise UserError(f"reward.weights must be {count} finite numbers, one for each of reward.fn")
        try:
            re.compile(self.format_pattern)
        except re.error as error:
            raise UserError(f"reward.format_pattern is not a regular expression: {error}") from error
