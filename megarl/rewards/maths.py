"""The `math` reward: finds a response's final answer, and has Math-Verify compare it."""

import logging
import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from megarl.rewards.builtin import references

_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
# GSM8K's #### counts only before a number that ends its line; otherwise it is a Markdown heading.
_MARKER = re.compile(
    r"(?:####(?= *[-$]*\d[\d,./%]*(?: [a-z]+)?\s*?$)|<answer>|^A:|(?i:answer)\**(?: is\b:?|\s*:))[\s*]*",
    re.MULTILINE,
)
_DISPLAYED = re.compile(r"\\\[.*?\\\]|\$\$.*?\$\$", re.DOTALL)
_SENTENCE_END = re.compile(r"\n|</answer>|[.!?;]\s|,? (?:because|since|which|as|so)\s")
_STARTS_AS_MATHS = re.compile(r"[-+]?[\d$\\(\[{.]")
_WORD = re.compile(r"(?<![\\a-zA-Z])[a-zA-Z]{3,}")
_NUMBER = r"-?\\?\$?\d[\d,./]*+\$?"
_OR = r"\b(?:or|maybe|perhaps|possibly)\b"
_EITHER = rf"{_NUMBER}(?:[ a-zA-Z,*(]{{0,20}}?){_OR}[ a-zA-Z,*]{{0,20}}{_NUMBER}"
_HEDGED_ENDING = re.compile(rf"{_EITHER}\D*$|(?:{_NUMBER},? ++){{2}}{_NUMBER}[^\d)\]}}$]*$")
_SEVERAL = ["(several)"]  # equal to no reference


def math_answer(response: str, row: dict[str, Any]) -> float | None:
    """1 if the final answer equals the row's `answer`, else 0. None if the row's cannot be read.

    The final answer is the last box or statement such as `The answer is ...` or `#### ...`, else the
    last expression. Candidates offered side by side are one answer, which equals none of them.
    """
    golds = [gold for answer in references(row) if (gold := _parse_reference(answer))]
    if not golds:
        return None
    guess = _parse_response(response.rpartition("</think>")[2].partition("<think>")[0])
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
    text = str(answer).strip()
    if re.fullmatch(r"[-+]?\d+\.?\d*[eE][-+]?\d{1,3}", text):  # in LaTeX, that e would be Euler's number
        text = format(Decimal(text), "f")
    if _BOX.search(text) or _MARKER.search(text):  # a whole worked solution
        return _parse_response(text)
    return _parse_latex(text.strip("$"))


def _parse_response(text: str) -> list[Any]:
    found = list(boxes(text))
    markers = list(_MARKER.finditer(text, found[-1][1] if found else 0))[-8:]
    statements = [_statement(text[marker.end() :]) for marker in markers]
    stated = [statement for statement in statements if _STARTS_AS_MATHS.match(statement)]
    if found:  # only a plain value after a box takes it back; a check of the result does not
        stated = [
            statement for statement in stated if "=" not in statement and len(_WORD.findall(statement)) < 2
        ]
        if not stated:
            return _parse_boxes(text, found)
    if statements and (parsed := _parse_statement((stated or statements)[-1])):
        return parsed
    return _SEVERAL if _HEDGED_ENDING.search(text[-300:]) else _parse(text)


def _statement(rest: str) -> str:
    displayed = _DISPLAYED.match(rest)
    return displayed[0] if displayed else _SENTENCE_END.split(rest, maxsplit=1)[0].strip().rstrip(".*")


def _parse_statement(statement: str) -> list[Any]:
    if re.search(_EITHER, statement[:300]):
        return _SEVERAL
    if leading := re.match(rf"({_NUMBER}%?)\** [a-zA-Z]{{2,}}", statement):  # "18 dollars for 9 eggs"
        return _parse(leading[1])
    if _WORD.search(statement) or re.search(r"\$|\\[(\[]", statement):
        return _parse(statement)
    return _parse_latex(statement)  # without delimiters, only its last number would be read


def _parse_boxes(text: str, found: list[tuple[int, int, str]]) -> list[Any]:
    """The last box, with those that are offered beside it."""
    start, _, content = found.pop()
    together = [content]
    while found and _joins(text[found[-1][1] : start]):
        start, _, content = found.pop()
        together.insert(0, content)
    answer = ", ".join(dict.fromkeys(together))
    return _SEVERAL if re.search(rf"\\text\{{[^}}]*{_OR}[^}}]*\d", answer) else _parse_latex(answer)


def _joins(gap: str) -> bool:
    if not re.search(r"[\w.!?=]", re.sub(rf"\\[a-z]+|\band\b|{_OR}", "", gap)):
        return True
    return len(gap) < 40 and bool(re.search(_OR, gap)) and not re.search(r"[.!?=\n]", gap)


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
