from dataclasses import dataclass
from typing import Any

from megarl.config.keys import NOT_NEGATIVE, POSITIVE, fixed_key, key, number_or


@dataclass
class EnvConfig:
    """The `env` section: multi-turn environments. `on_limit` and `on_error` apply to agents too."""

    cls: str | None = fixed_key(
        None, "Environment class: a built-in name, `file.py:name` or `package.module:name`."
    )
    args: dict[str, Any] = fixed_key({}, "Keyword arguments for the environment's constructor.")
    max_turns: int = key(8, "Maximum number of turns in an episode.", POSITIVE)
    timeout: float = key(300.0, "Time limit for one call to the environment, in seconds.", POSITIVE)
    processes: int = key(
        0,
        "Environment workers per replica, killed when stuck. 0 runs environments in the rank's process.",
        NOT_NEGATIVE,
    )
    on_limit: str = fixed_key(
        "floor",
        "How to score an episode that hits the turn or context limit: give it the `floor` unless it has "
        "earned more than 0, `keep` its rewards, `grade` its last reply, `drop` it, or add this number.",
        number_or("floor", "keep", "grade", "drop"),
    )
    on_error: str = fixed_key(
        "floor",
        "How to score an episode whose environment or agent raises, crashes or times out after the first "
        "reply: give it the `floor`, `drop` it, or use this number as its return.",
        number_or("floor", "drop"),
    )
