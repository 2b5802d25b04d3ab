"""Compares a response's final answer with the reference, using Math-Verify. Runs in the sandbox."""

import logging
import re
from contextlib import suppress
from dataclasses import replace
from typing import Any

from megarl.rewards.extraction import FinalAnswer, final_answer, reference_answer
from megarl.rewards.spelling import as_latex, as_words, in_base, number_in_words, plain_numbers
from megarl.rewards.units import Quantity, agree, leading_unit, split_unit

_MAX_EXTRACTED = 200  # characters of an extracted answer
_INLINE_MATHS = re.compile(r"(\$\$?|\\[(\[])([^$\n]{1,200}?)(\1|\\[)\]])")
_LAST_NUMBER = re.compile(r"(?<![\^\d{])\d++(?!.*(?<![\^{])\d)\}?\$?", re.DOTALL)


class Comparison:
    """The sandboxed half of the `math` reward."""

    def grade(self, spoken: str, accepted: list[str]) -> dict[str, Any]:
        guess = final_answer(spoken)
        is_right = spoken.strip() in accepted or any(_equal(reference_answer(a), guess) for a in accepted)
        if guess.fallback and not any(map(as_words, accepted)) and _in_digits(guess) is guess:
            guess = guess.fallback
        extracted = guess.text
        if guess.is_prose and not as_words(guess.text):
            extracted = str((_parse(replace(guess, text=_quantity(guess).value)) or [""])[-1])
        return {"score": float(is_right), "extracted": extracted[-_MAX_EXTRACTED:]}


def _equal(gold: FinalAnswer, guess: FinalAnswer) -> bool:
    if _without_spacing(gold.text) == _without_spacing(guess.text):
        return bool(gold.text)
    if gold.is_hedged or guess.is_hedged:
        return False
    gold, guess = _in_digits(gold), _in_digits(guess)
    if as_words(gold.text) and as_words(guess.text):
        return as_words(gold.text) == as_words(guess.text)
    if guess.fallback:
        return _equal(gold, guess.fallback) or _equal_quantities(gold, guess)
    numerals = in_base(gold.text), in_base(guess.text)
    if all(numerals):
        return numerals[0] == numerals[1]
    if numeral := numerals[0] or numerals[1]:  # the question names the base, so one side may omit it
        return numeral[0] in (gold.text.upper(), guess.text.upper())
    return _equal_quantities(gold, guess)


def _equal_quantities(gold: FinalAnswer, guess: FinalAnswer) -> bool:
    wanted = _quantity(gold, _quantity(guess).unit)
    guessed = _quantity(guess, wanted.unit)
    values = _parse(replace(gold, text=wanted.value)), _parse(replace(guess, text=guessed.value))
    if agree(wanted.unit, guessed.unit) and _equal_values(*values):
        return True
    is_algebra = (wanted.may_be_variable or guessed.may_be_variable) and not (wanted.unit and guessed.unit)
    return is_algebra and _equal_values(_parse(gold), _parse(guess))


def _quantity(answer: FinalAnswer, expected: tuple[str, ...] = ()) -> Quantity:
    """Splits an answer into value and unit. In prose, the unit is the one after the last number."""
    text = plain_numbers(answer.text)
    if not answer.is_prose:
        return split_unit(text, expected)
    ending = text[-300:]
    number = _LAST_NUMBER.search(ending)
    unit = split_unit("1" + leading_unit(ending[number.end() :])).unit if number else ()
    without_units = _INLINE_MATHS.sub(lambda match: match[1] + split_unit(match[2]).value + match[3], text)
    return Quantity(without_units, unit)


def _without_spacing(text: str) -> str:
    return re.sub(r" ?([-+*/=^]) ?", r"\1", " ".join(text.split()))


def _in_digits(answer: FinalAnswer) -> FinalAnswer:
    words = as_words(answer.text)
    number = number_in_words(words) if words else None
    return answer if number is None else FinalAnswer(str(number))


def _parse(answer: FinalAnswer) -> list[Any]:
    """Returns the SymPy expression, if there is one, followed by the text that it was parsed from."""
    # Imported here, as SymPy is slow to load. The sandbox's deadline replaces Math-Verify's timeouts.
    from math_verify import ExprExtractionConfig, LatexExtractionConfig, parse

    logging.getLogger("math_verify").setLevel(logging.ERROR)
    # Math-Verify's list of units has single letters, so it would strip the `h` from `2\pi r h`.
    latex = LatexExtractionConfig()
    latex = replace(latex, normalization_config=replace(latex.normalization_config, units=False))
    bare = re.sub(r"^\$+|(?<!\\)\$+\.?$|\.$", "", answer.text.strip())
    text = plain_numbers(answer.text) if answer.is_prose else rf"\boxed{{{as_latex(bare)}}}"
    return list(parse(text, [latex, ExprExtractionConfig()], parsing_timeout=0))


def _equal_values(gold: list[Any], guess: list[Any]) -> bool:
    from math_verify import verify

    if not verify(gold, guess, timeout_seconds=0):
        return bool(gold and guess) and _equal_sets(gold[0], guess[0])
    # Math-Verify rounds to fixed decimal places, so it finds all tiny numbers equal.
    try:
        first, second = complex(gold[0].doit()), complex(guess[0].doit())
    except (TypeError, AttributeError, OverflowError, ValueError):
        return True
    largest = max(abs(first), abs(second))
    return largest > 1e-3 or abs(first - second) <= 1e-3 * largest


def _equal_sets(first: Any, second: Any) -> bool:
    """Whether one side is an inequality in one variable, and the other the interval that solves it."""
    from sympy import Set

    if isinstance(first, Set) == isinstance(second, Set):
        return False
    interval, inequality = (first, second) if isinstance(first, Set) else (second, first)
    with suppress(Exception):  # SymPy's errors share no base class
        return bool(re.search("[<>]", str(inequality))) and bool(inequality.as_set() == interval)
    return False
