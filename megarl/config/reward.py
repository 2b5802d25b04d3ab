import math
import re
from dataclasses import dataclass
from typing import Any

from megarl.config.keys import NOT_NEGATIVE, POSITIVE, fixed_key, key, number_or
from megarl.errors import UserError


@dataclass
class RewardConfig:
    """The `reward` section: the reward functions, and the graders that run them."""

    fn: list[str] = fixed_key(
        [], "Reward function: a built-in name, `file.py:name` or `package.module:name`. A list is summed."
    )
    weights: list[float] = fixed_key([], "Weight of each function in `fn`. The default is 1.")
    group_fn: list[str] = fixed_key([], "Functions that score a whole group at once, added to `fn`'s score.")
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

    def validate(self) -> None:
        count = len(self.fn)
        if self.weights and not (len(self.weights) == count and all(map(math.isfinite, self.weights))):
            raise UserError(f"reward.weights must be {count} finite numbers, one for each of reward.fn")
        try:
            re.compile(self.format_pattern)
        except re.error as error:
            raise UserError(f"reward.format_pattern is not a regular expression: {error}") from error
