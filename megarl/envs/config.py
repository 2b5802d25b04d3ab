"""The `env` section."""

from dataclasses import dataclass
from typing import Any

from megarl.keys import POSITIVE, fixed_key, key


@dataclass
class EnvConfig:
    cls: str | None = fixed_key(
        None, "Environment class: a built-in name, `file.py:name` or `package.module:name`."
    )
    args: dict[str, Any] = fixed_key({}, "Keyword arguments for the environment's constructor.")
    max_turns: int = key(8, "An episode ends after this many turns.", POSITIVE)
    timeout: float = key(300.0, "Seconds for one call to the environment.", POSITIVE)
