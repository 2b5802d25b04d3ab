"""What an environment's `step` returns."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Step:
    observation: str | list[dict[str, Any]] | None = None  # a string is one user message
    reward: float | None = 0.0  # None means unscorable, and drops the episode
    done: bool = False
    context: list[dict[str, Any]] | None = (
        None  # replaces the conversation so far; the observation follows it
    )
