"""The demo's task: small sums, which the teacher gets right far more often than the student."""

import random
import re
from typing import Any


def rows() -> list[dict[str, str]]:
    """Distinct sums in a fixed random order, so that any slice can serve as a held-out set."""
    pairs = [(a, b) for a in range(1, 10) for b in range(1, 10)]
    random.Random(0).shuffle(pairs)
    return [{"prompt": f"{a} + {b} = ?", "answer": str(a + b)} for a, b in pairs]


def reward(response: str, row: dict[str, Any]) -> float:
    """Scores 1 if the reply contains the sum. Only evaluation uses this reward."""
    return float(row["answer"] in re.findall(r"\d+", response))
