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


def pairs(samples: list[dict[str, str]]) -> list[dict[str, str]]:
    """Preferences for the demos, from the model's own replies: the right number, over a wrong reply.

    A reward model that has not seen the policy's own mistakes gives high scores to gibberish.
    """
    draw, found = random.Random(0), []
    forms = ["{}", "{}", "{}.", "The answer is {}."]
    for sample in samples:
        answer, sampled = int(sample["answer"]), sample["response"]
        right = draw.choice(forms).format(answer)
        wrong = draw.choice(forms).format(draw.choice([answer - 1, (answer + draw.randint(1, 98)) % 99]))
        if reward(sampled, sample):
            right = sampled
        elif draw.random() < 0.7:
            wrong = sampled
        found.append({"prompt": sample["prompt"], "chosen": right, "rejected": wrong})
    return found
