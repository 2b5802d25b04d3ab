"""The simple built-in rewards."""

import re
from typing import Any

from megarl.chat.reasoning import THINK, after_thinking, closes_reasoning, split_reasoning
from megarl.chat.replies import is_in_channels


def exact_match(response: str, row: dict[str, Any]) -> float | None:
    """1 if the response, without reasoning and outer whitespace, is the row's `answer` or one in its list."""
    answers = [str(answer).strip() for answer in references(row)]
    return float(after_thinking(response).strip() in answers) if answers else None


def follows_format(response: str, pattern: str) -> float:
    """A pattern that asks for `<think>` tags also takes reasoning in gpt-oss's or Gemma 4's channels."""
    if THINK.close in pattern and is_in_channels(response):
        reasoning, answer = split_reasoning(response, closes_reasoning(response))
        response = f"{THINK.open}{reasoning}{THINK.close}{answer}" if reasoning else answer
    return float(re.fullmatch(pattern, response.strip(), re.DOTALL) is not None)


def overlong_penalty(tokens: int, limit: int, buffer: int) -> float:
    """0 until `buffer` tokens before the limit, then falling linearly to -1 (Yu et al., DAPO, 2025)."""
    return max(min(limit - buffer - tokens, 0) / buffer, -1.0)


def references(row: dict[str, Any]) -> list[Any]:
    """The row's accepted answers, without any that are None, NaN or blank."""
    if "answer" not in row:
        raise KeyError(f"the row has no reference answer; name one of {list(row)} in data.answer_key")
    answers = row["answer"] if isinstance(row["answer"], list) else [row["answer"]]
    return [answer for answer in answers if answer is not None and answer == answer and str(answer).strip()]
