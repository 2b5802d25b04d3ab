"""What an environment's `step` returns."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Step:
    """What an environment's `step` returns for one reply of the policy."""

    observation: Any = None  # messages; or a string or a PIL image, which is one user message
    reward: float | None = 0.0  # None means unscorable, and drops the episode
    done: bool = False
    context: list[dict[str, Any]] | None = None  # replaces the conversation so far; the observation follows
    metrics: Mapping[str, float] | None = None  # summed over an episode, and logged as `env/<name>`
