"""The `reward` section."""

import math
import re
from dataclasses import dataclass

from megarl.errors import UserError
from megarl.keys import POSITIVE, fixed_key, key


@dataclass
class RewardConfig:
    fn: list[str] = fixed_key(
        [], "A built-in name, `file.py:name` or `package.module:name`; or a list to sum."
    )
    weights: list[float] = fixed_key([], "The weight of each function in the sum; 1 by default.")
    timeout: float = key(60.0, "Seconds for grading one episode.", POSITIVE)
    workers: int | None = key(None, "Grading processes a replica: 2 to 8 by cores, or 32 if async.", POSITIVE)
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
