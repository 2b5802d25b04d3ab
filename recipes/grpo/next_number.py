"""The demo's task: say which number comes next, with no other number before it.

The model mostly knows the answer, but at first repeats the question. Copying earns nothing here,
whereas a task like naming the larger of two numbers lets it settle for always copying the first.
"""

import random
import re
from typing import Any


def rows() -> list[dict[str, str]]:
    """Distinct questions in a fixed random order, so that any slice can serve as a held-out set."""
    question = "Which number comes right after {}? Reply with only the number."
    numbers = random.Random(0).sample(range(10, 99), 89)
    return [{"prompt": question.format(number), "answer": str(number + 1)} for number in numbers]


def reward(response: str, row: dict[str, Any]) -> float:
    first_number = re.search(r"\d+", response)
    return float(first_number is not None and first_number[0] == row["answer"])


def pairs(questions: list[dict[str, str]], per_question: int) -> list[dict[str, str]]:
    """Preferences for the reward-model and DPO demos: the right number, over an echo or another number."""
    draw, found = random.Random(0), []
    right = ["{}", "{}", "{}.", "The answer is {}."]
    for row in questions * per_question:
        answer = int(row["answer"])
        other = draw.choice([number for number in range(100) if number != answer])
        wrong = [draw.choice(right).format(number) for number in (answer - 1, answer - 1, other, other)]
        wrong += [
            f"The number that comes right after {answer - 1}",
            f"After {answer - 1},",
            "Here is the answer:",
        ]
        chosen = draw.choice(right).format(answer)
        found.append({"prompt": row["prompt"], "chosen": chosen, "rejected": draw.choice(wrong)})
    return found
