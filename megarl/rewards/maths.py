"""The `math` reward: compares a response's final answer with the reference, by Math-Verify."""

import logging
import re
from contextlib import suppress
from typing import Any

from megarl.rewards.attempt import after_thinking
from megarl.rewards.builtin import references
from megarl.rewards.extraction import Answer, final_answer, reference_answer
from megarl.rewards.spelling import as_latex, as_words, in_base, number_in_words, plain_numbers

_LONGEST_SHOWN = 200  # characters of an extracted answer


def math_answer(response: str, row: dict[str, Any]) -> float | None:
    """1 if the final answer equals the row's `answer`, else 0. None if the row has none.

    The final answer is the last box or statement such as `The answer is ...` or `#### ...`, else the
    last expression. Candidates offered side by side are one answer, which equals none of them.
    """
    score: float | None = grade_answer(after_thinking(response), row)["score"]
    return score


def grade_answer(spoken: str, row: dict[str, Any]) -> dict[str, Any]:
    """The score, and the answer that was extracted from a reply without its reasoning."""
    written = [str(answer).strip() for answer in references(row)]
    guess = final_answer(spoken)
    is_right = spoken.strip() in written or any(_equal(reference_answer(each), guess) for each in written)
    if guess.otherwise and not any(map(as_words, written)) and _in_digits(guess) is guess:
        guess = guess.otherwise
    extracted = guess.text
    if guess.is_prose and not as_words(guess.text):
        extracted = str((_parse(guess) or [""])[-1])
    return {"score": float(is_right) if written else None, "extracted": extracted[-_LONGEST_SHOWN:]}


def _equal(gold: Answer, guess: Answer) -> bool:
    if _without_spacing(gold.text) == _without_spacing(guess.text):
        return bool(gold.text)
    if gold.is_hedged or guess.is_hedged:
        return False
    gold, guess = _in_digits(gold), _in_digits(guess)
    if as_words(gold.text) and as_words(guess.text):
        return as_words(gold.text) == as_words(guess.text)
    if guess.otherwise:
        return _equal(gold, guess.otherwise) or _equal_values(_parse(gold), _parse(guess))
    numerals = in_base(gold.text), in_base(guess.text)
    if all(numerals):
        return numerals[0] == numerals[1]
    if numeral := numerals[0] or numerals[1]:  # the question names the base, so one side may omit it
        return numeral[0] in (gold.text.upper(), guess.text.upper())
    return _equal_values(_parse(gold), _parse(guess))


def _without_spacing(text: str) -> str:
    return re.sub(r" ?([-+*/=^]) ?", r"\1", " ".join(text.split()))


def _in_digits(answer: Answer) -> Answer:
    words = as_words(answer.text)
    number = number_in_words(words) if words else None
    return answer if number is None else Answer(str(number))


def _parse(answer: Answer) -> list[Any]:
    """SymPy's expression if there is one, and then the text that gave it."""
    # Imported here, as SymPy is slow to load. Its own timeouts use signals, which work only in the
    # main thread; the grader's deadline stands in for them.
    from math_verify import parse

    logging.getLogger("math_verify").setLevel(logging.ERROR)
    if answer.is_prose:
        return list(parse(plain_numbers(answer.text), parsing_timeout=0))
    bare = re.sub(r"^\$+|(?<!\\)\$+\.?$|\.$", "", answer.text.strip())
    return list(parse(rf"\boxed{{{as_latex(bare)}}}", parsing_timeout=0))


def _equal_values(gold: list[Any], guess: list[Any]) -> bool:
    from math_verify import verify

    if not verify(gold, guess, timeout_seconds=0):
        return bool(gold and guess) and _equal_sets(gold[0], guess[0])
    # Math-Verify rounds to fixed decimal places, so that all small numbers are equal to it.
    try:
        first, second = complex(gold[0].doit()), complex(guess[0].doit())
    except (TypeError, AttributeError, OverflowError, ValueError):
        return True
    largest = max(abs(first), abs(second))
    return largest > 1e-3 or abs(first - second) <= 1e-3 * largest


def _equal_sets(first: Any, second: Any) -> bool:
    """An inequality in one variable beside the interval that solves it."""
    from sympy import Set

    if isinstance(first, Set) == isinstance(second, Set):
        return False
    interval, inequality = (first, second) if isinstance(first, Set) else (second, first)
    with suppress(Exception):  # SymPy's errors share no base class
        return bool(re.search("[<>]", str(inequality))) and bool(inequality.as_set() == interval)
    return False
