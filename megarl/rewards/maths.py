"""The `math` reward: finds a response's final answer, and has Math-Verify compare it."""

import logging
import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from megarl.rewards.builtin import references

_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_MARKER = re.compile(r"(?:####|<answer>|^A:|(?i:answer)\**(?: is\b:?|\s*:))[\s*]*", re.MULTILINE)
_STARTS_AS_MATHS = re.compile(r"[-+]?[\d$\\(\[{.]")
_SENTENCE_END = re.compile(r"\n|</answer>|[.!?;]\s|,? (?:because|since|which|as|so)\s")
_OR = r"(?:(?:or|maybe|perhaps|possibly)\b\W*?\s*)+"
_NUMBER = r"-?\\?\$?\d[\d,./]*\$?"
_ALTERNATIVES = re.compile(
    r"(?:[\s,;$]|\\[()\[\]]|\b(?:and|or|maybe|perhaps|possibly)\b|\\text|\\q?quad|[{}])*"
)
_HEDGED_NUMBERS = re.compile(rf"{_NUMBER}[\s,]*{_OR}{_NUMBER}\D*$|(?:{_NUMBER}(?:,\s+| +)){{2}}{_NUMBER}\D*$")


def math_answer(response: str, row: dict[str, Any]) -> float | None:
    """1 if the final answer equals the row's `answer`, else 0. None if the row's cannot be read.

    The final answer is the last box or statement such as `The answer is ...` or `#### ...`, else the
    last expression. Candidates offered side by side are one answer, which equals none of them.
    """
    golds = [gold for answer in references(row) if (gold := _parse_reference(answer))]
    if not golds:
        return None
    guess = _parse_response(response.rpartition("</think>")[2])
    return float(any(_equal(gold, guess) for gold in golds))


def boxes(text: str) -> Iterator[tuple[int, int, str]]:
    """The start, end and content of each closed, outermost box."""
    end = 0
    while opening := _BOX.search(text, end):
        depth, end = 1, opening.end()
        for brace in re.compile(r"\\.|[{}]", re.DOTALL).finditer(text, end):
            depth += {"{": 1, "}": -1}.get(brace[0], 0)
            if depth == 0:
                end = brace.end()
                yield opening.start(), end, text[opening.end() : brace.start()]
                break
        else:
            return


def _parse_reference(answer: Any) -> list[Any]:
    text = format(Decimal(repr(answer)), "f") if isinstance(answer, float) else str(answer).strip()
    if _BOX.search(text) or _MARKER.search(text):  # a whole worked solution
        return _parse_response(text)
    return _parse_latex(text.strip("$"))


def _parse_response(text: str) -> list[Any]:
    found = list(boxes(text))
    after = found[-1][1] if found else 0
    statements = [
        _SENTENCE_END.split(text[m.end() :], maxsplit=1)[0] for m in list(_MARKER.finditer(text, after))[-8:]
    ]
    if stated := [statement for statement in statements if _STARTS_AS_MATHS.match(statement)]:
        return _parse_prose(stated[-1])
    if found:
        start, _, content = found.pop()
        together = [content]
        while found and _ALTERNATIVES.fullmatch(text, found[-1][1], start):
            start, _, content = found.pop()
            together.insert(0, content)
        return _parse_latex(", ".join(dict.fromkeys(together)))
    return (
        statements and (_parse_prose(statements[-1]) or _parse_latex(statements[-1].strip(" .*")))
    ) or _parse_prose(text)


def _parse_prose(text: str) -> list[Any]:
    if _HEDGED_NUMBERS.search(text[-300:]):
        return ["(several)"]
    bare = text.strip().rstrip(".*")
    if re.search(r"[\\^{(\[]", bare) and not re.search(r"\$|\\[(\[]|(?<![\\a-zA-Z])[a-zA-Z]{3}", bare):
        return _parse_latex(bare)  # LaTeX without delimiters, of which only a last number would be read
    return _parse(text)


def _parse_latex(text: str) -> list[Any]:
    return _parse(rf"\boxed{{{text}}}")


def _parse(text: str) -> list[Any]:
    # Imported here, as SymPy is slow to load. Its own timeouts use signals, which work only in the
    # main thread; the grader's deadline stands in for them.
    from math_verify import parse

    logging.getLogger("math_verify").setLevel(logging.ERROR)
    return list(parse(text, parsing_timeout=0))


def _equal(gold: list[Any], guess: list[Any]) -> bool:
    from math_verify import verify

    if not verify(gold, guess, timeout_seconds=0):
        return False
    # Math-Verify rounds to fixed decimal places, so that all small numbers are equal to it.
    try:
        first, second = complex(gold[0].doit()), complex(guess[0].doit())
    except (TypeError, AttributeError, OverflowError, ValueError):
        return True
    largest = max(abs(first), abs(second))
    return largest > 1e-3 or abs(first - second) <= 1e-3 * largest
