"""The demo's task: say which of two numbers is larger, and nothing before it."""

import random
import re
from itertools import permutations
from typing import Any


def rows(count: int) -> list[dict[str, str]]:
    """Distinct questions, so that any split of them holds some out."""
    pairs = random.Random(0).sample(list(permutations(range(10, 100), 2)), count)
    question = "Which is larger, {} or {}? Reply with only the number."
    return [{"prompt": question.format(*pair), "answer": str(max(pair))} for pair in pairs]


def reward(response: str, row: dict[str, Any]) -> float:
    first_number = re.search(r"\d+", response)
    return float(first_number is not None and first_number[0] == row["answer"])
