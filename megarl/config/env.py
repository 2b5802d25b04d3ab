"""The `env` section."""

from dataclasses import dataclass
from typing import Any

from megarl.config.keys import NOT_NEGATIVE, POSITIVE, fixed_key, key, number_or


@dataclass
class EnvConfig:
    cls: str | None = fixed_key(
        None, "Environment class: a built-in name, `file.py:name` or `package.module:name`."
    )
    args: dict[str, Any] = fixed_key({}, "Keyword arguments for the environment's constructor.")
    max_turns: int = key(8, "An episode ends after this many turns.", POSITIVE)
    timeout: float = key(300.0, "Seconds for one call to the environment.", POSITIVE)
    processes: int = key(
        0,
        "A replica's worker processes for environments, killed when stuck; 0 is the trainer's own.",
        NOT_NEGATIVE,
    )
    on_limit: str = fixed_key(
        "floor",
        "At the turn or context limit: the `floor` unless something was earned, `keep` what was earned, "
        "`grade` the last reply, `drop` the episode, or add this number.",
        number_or("floor", "keep", "grade", "drop"),
    )
    on_error: str = fixed_key(
        "floor",
        "If an environment or agent raises, crashes or times out after the policy's first reply: "
        "the `floor`, `drop` the episode, or this number as its return.",
        number_or("floor", "drop"),
    )
