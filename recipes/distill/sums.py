"""The demo's task: small sums, which the teacher answers far more often than the student."""

import random
import re
from typing import Any


def rows() -> list[dict[str, str]]:
    """In a fixed shuffle, so that any split of them holds some out."""
    pairs = [(a, b) for a in range(1, 10) for b in range(1, 10)]
    random.Random(0).shuffle(pairs)
    return [{"prompt": f"{a} + {b} = ?", "answer": str(a + b)} for a, b in pairs]


def reward(response: str, row: dict[str, Any]) -> float:
    """Only evaluation uses it."""
    return float(row["answer"] in re.findall(r"\d+", response))
