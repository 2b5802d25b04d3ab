"""The `reward` section."""

import math
import re
from dataclasses import dataclass
from typing import Any

from megarl.config.keys import NOT_NEGATIVE, POSITIVE, fixed_key, key, number_or
from megarl.errors import UserError


@dataclass
class RewardConfig:
    fn: list[str] = fixed_key(
        [], "A built-in name, `file.py:name` or `package.module:name`; or a list to sum."
    )
    weights: list[float] = fixed_key([], "The weight of each function of `fn` in the sum; 1 by default.")
    group_fn: list[str] = fixed_key([], "Functions that score a whole group at once, added to `fn`'s score.")
    args: dict[str, Any] = fixed_key(
        {}, "Keyword arguments for each reward function or class that takes them."
    )
    timeout: float = key(60.0, "Seconds for one call to a reward function.", POSITIVE)
    retries: int = key(3, "Further tries, with backoff, after an exception or a time-out.", NOT_NEGATIVE)
    on_failure: str = fixed_key(
        "drop", "Or a number: the score of an episode whose grading failed on every try.", number_or("drop")
    )
    max_concurrency: int | None = key(None, "The most calls in flight in the whole job.", POSITIVE)
    workers: int | None = key(
        None, "A replica's calls at once; by default 2 to 8 by cores, and any number of async ones.", POSITIVE
    )
    format_pattern: str = fixed_key(
        r"(<think>)?((?!</?think>).)*</think>((?!</?think>).)+",
        "The regular expression that the `format` reward matches against the whole response.",
    )
    overlong_buffer: int | None = fixed_key(
        None, "`overlong` starts this many tokens before the limit; a fifth of it by default.", POSITIVE
    )

    def validate(self) -> None:
        one_each = len(self.weights) == len(self.fn) and all(map(math.isfinite, self.weights))
        if self.weights and not one_each:
            raise UserError(
                f"reward.weights must be {len(self.fn)} finite numbers, one for each of reward.fn"
            )
        try:
            re.compile(self.format_pattern)
        except re.error as error:
            raise UserError(f"reward.format_pattern is not a regular expression: {error}") from error
