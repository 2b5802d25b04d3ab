"""Extracts the final answer from a maths response, as text."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from megarl.rewards.spelling import as_latex, as_words, in_base, plain_numbers, with_operators
from megarl.rewards.units import leading_unit, split_unit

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
_MATHS_WORDS = re.compile(r"\\[a-zA-Z]+(?:\{[^{}]*\})?|(?<![a-zA-Z])(?:sqrt|sin|cos|tan|log|exp|inf\w*)")
_FIRST_WORD = re.compile(r" (?!(?:sqrt|pi|sin|cos|tan|log|ln|exp)\b)[a-zA-Z]{2,}")
_NOT_EXACTLY = re.compile(r"(?:not|(?:less|more|fewer|greater) than) \W*\d")
_PART_OF_THE_VALUE = re.compile(
    r" (?:to \d|(?:halve|third|quarter|fifth|tenth|hundredth|thousandth)s\b|factorial)"
)


@dataclass(frozen=True)
class FinalAnswer:
    """An answer extracted from a response or a reference."""

    text: str
    is_prose: bool = False  # the answer is the last expression in `text`
    is_hedged: bool = False  # `text` offers several candidates, and matches none of them
    # Set when `text` is words, which may be a mere remark. It is used if the reference is not words.
    fallback: "FinalAnswer | None" = None


def final_answer(text: str) -> FinalAnswer:
    """The last box or statement such as `The answer is ...` or `#### ...`, else the whole text."""
    boxed = list(boxes(text))
    markers = list(_MARKER.finditer(text, boxed[-1][1] if boxed else 0))[-8:]
    statements = [_statement(text[marker.end() :]) for marker in markers]
    stated = [statement for statement in statements if _STARTS_AS_MATHS.match(as_latex(statement[:40]))]
    if boxed:  # only a plain value after a box overrides the box; a check of the result does not
        stated = [value for value in stated if "=" not in value and len(_WORD.findall(value)) < 2]
        if not stated:
            return _from_boxes(text, boxed)
    last = (stated or statements or [""])[-1]
    if not last:
        return _from_whole_text(text.strip())
    if as_words(last):
        return FinalAnswer(last, fallback=_from_whole_text(text.strip()))
    return _from_statement(last)


def reference_answer(text: str) -> FinalAnswer:
    """Reads a reference as one expression, unless a box or a marker shows it to be a worked solution."""
    return final_answer(text) if _BOX.search(text) or _MARKER.search(text) else FinalAnswer(text.strip())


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


def _statement(rest: str) -> str:
    displayed = _DISPLAYED.match(rest)
    return displayed[0] if displayed else _SENTENCE_END.split(rest, maxsplit=1)[0].strip().rstrip(".*")


def _from_whole_text(text: str) -> FinalAnswer:
    if _HEDGED_ENDING.search(text[-300:]):
        return FinalAnswer(text, is_hedged=True)
    if len(text) <= 200:
        whole = _strip_markup(text).removesuffix(".")
        bare = split_unit(whole).value
        if _is_expression(bare) and (as_latex(bare).isascii() or in_base(bare)):
            return FinalAnswer(whole)
    return FinalAnswer(text, is_prose=True)


def _from_statement(statement: str) -> FinalAnswer:
    if re.search(_EITHER, statement[:300]) or _NOT_EXACTLY.match(statement):
        return FinalAnswer(statement, is_hedged=True)
    plain = with_operators(plain_numbers(_strip_markup(statement)))
    if _is_expression(split_unit(plain).value):
        return FinalAnswer(plain)
    words = _FIRST_WORD.search(plain)
    head = plain[: words.start()].rstrip(",*") if words else ""
    if words and _STARTS_AS_MATHS.match(as_latex(head)) and _is_expression(head):  # "18 dollars for 9 eggs"
        if _PART_OF_THE_VALUE.match(plain, words.start()):
            return FinalAnswer(statement, is_hedged=True)
        return FinalAnswer(head + leading_unit(plain[words.start() :]))
    return FinalAnswer(statement, is_prose=True)


def _strip_markup(text: str) -> str:
    """Strips Markdown's bold and currency signs. The stars in `2**3**2` are powers, and stay."""
    return re.sub(r"(?<![\w)])\*\*|\*\*(?![\w(-])|[€£¥₹]", "", text)


def _is_expression(text: str) -> bool:
    """Whether the text is maths alone. If it were read as prose, only its last number would count."""
    if in_base(text) or re.fullmatch("[a-zA-Z]{2}", text):
        return True
    rest = _MATHS_WORDS.sub("", plain_numbers(text)).strip("$")
    has_words = _WORD.search(rest) or re.search(r"(?<!\S)(?!pi|ln)[a-zA-Z]{2}(?!\S)|\n", rest)
    return not (has_words or re.search(r"(?<!\\)\$|\\[(\[]", rest))


def _from_boxes(text: str, boxed: list[tuple[int, int, str]]) -> FinalAnswer:
    """The last box, joined with the boxes that are listed right before it."""
    start, end, content = boxed.pop()
    contents = [content]
    while boxed and _joins_boxes(text[boxed[-1][1] : start]):
        start, _, content = boxed.pop()
        contents.insert(0, content)
    answer = ", ".join(dict.fromkeys(contents))
    if unit := leading_unit(re.sub(r"^(?:\$|\\\)|\*)+", "", text[end : end + 100])):  # as in `\boxed{5} km`
        with_unit = rf"{answer}\text{{{unit}}}"
        answer = with_unit if split_unit(with_unit).value == answer else answer
    return FinalAnswer(answer, is_hedged=bool(re.search(rf"\\text\{{[^}}]*{_OR}[^}}]*\d", answer)))


def _joins_boxes(gap: str) -> bool:
    """Whether the text between two boxes makes them a list or alternatives."""
    if not re.search(r"[\w.!?=]", re.sub(rf"\\[a-z]+|\band\b|{_OR}", "", gap)):
        return True
    return len(gap) < 40 and bool(re.search(_OR, gap)) and not re.search(r"[.!?=\n]", gap)
