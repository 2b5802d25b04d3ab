"""Normalizes informally typed maths to the LaTeX that Math-Verify parses."""

import re
from decimal import Decimal

_SYMBOLS = {
    "\N{MINUS SIGN}": "-",
    "\N{EN DASH}": "-",
    "\N{MULTIPLICATION SIGN}": r"\times ",
    "\N{MIDDLE DOT}": r"\cdot ",
    "\N{DIVISION SIGN}": "/",
    "\N{UNION}": r"\cup ",
    "π": r"\pi ",
    "∞": r"\infty ",
    "≤": r"\le ",
    "≥": r"\ge ",
    "≠": r"\ne ",
    "±": r"\pm ",
    "°": r"^\circ ",
    "½": r"\frac{1}{2}",
    "¼": r"\frac{1}{4}",
    "¾": r"\frac{3}{4}",
    "⅓": r"\frac{1}{3}",
    "⅔": r"\frac{2}{3}",
    "√": "sqrt",
    "<=": r"\le ",
    ">=": r"\ge ",
    "**": "^",
}
_SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻", "0123456789-")
_SUBSCRIPTS = str.maketrans("₀₁₂₃₄₅₆₇₈₉", "0123456789")
_SCALES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_SMALL = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen "
    "seventeen eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_NUMBER_WORDS = {word: value for value, word in enumerate(_SMALL.split())}
_NUMBER_WORDS |= {word: 10 * value for value, word in enumerate(_TENS.split(), 2)}

_TEXT = r"\\(?:text|textrm|textbf|textit|mathrm|mathbf|mbox)\s*\{"
_SCALE = "|".join(_SCALES)
_SCALED = re.compile(
    rf"(\d[\d,]*(?:\.\d+)?|\.\d+)(?:\s|\\[, ]|~)*(?:{_TEXT}\s*({_SCALE})s?\b[^}}]*\}}|({_SCALE})s?\b(?!-))",
    re.IGNORECASE,
)
_SCIENTIFIC = re.compile(r"(?<![\w.])(?:\d+(?:\.\d*)?|\.\d+)[eE][-+]?\d{1,3}(?![\w.]\d|\w)")
_BASE = re.compile(
    r"\(?(-?(?:\d[\dA-Z.]*|[A-F][\dA-F]+))\)?(?:_\{?(?:\\text\{)?(\d+)\}*| \(?(?:in )?base (\d+)\)?)"
)
_OPERATIONS = {
    r"^(?:negative|minus) ": "-",
    r"(?<=[\d)}]) times (?=\d|sqrt|pi\b|\\)": "*",
    r"(?<=\d) (?:over|divided by) (?=\d)": "/",
    r"(?<=\d) plus (?=\d)": "+",
    r"(?<=\d) minus (?=\d)": "-",
    r"(?<=\d) and (?=-?\d[\d./]*$)": ", ",
    r"(?<=\d) and a half\b": ".5",
    r"(?<=\d) squared\b": "^2",
    r"(?<=\d) cubed\b": "^3",
    r"(?<=\d) dozen\b": "*12",
}
_SHORT_WORDS = {"an", "as", "at", "in", "is", "it", "no", "of", "on", "or", "to", "up"}
_BASE_PREFIXES = {"0x": "16", "0b": "2", "0o": "8"}
_MATHS_NAMES = r"(?i:pi|inf|infty|infinity|oo)|[xyz]+|[abc]+|[mn]+|[pq]+"  # and the usual products
_NAMES = re.compile(r"(?<![\\a-zA-Z])(pi|sin|cos|tan|log|ln|exp)(?![a-zA-Z])")


def plain_numbers(text: str) -> str:
    """Writes out numbers such as `3 million` and `1e-5` in digits. Safe to apply to prose."""
    text = text.replace("\N{MINUS SIGN}", "-")
    if "e^" not in text:  # beside `e^`, the e in `2e-1` is most likely Euler's number too
        text = _SCIENTIFIC.sub(lambda match: format(Decimal(match[0]), "f"), text)
    for _ in range(2):  # as in "3 hundred thousand"
        text = _SCALED.sub(_expand_scale, text)
    return text


def with_operators(statement: str) -> str:
    """Rewrites `negative 5`, `3 over 4` and `5 squared` with symbols."""
    for words, symbol in _OPERATIONS.items():
        statement = re.sub(words, symbol, statement)
    return statement


def as_latex(text: str) -> str:
    """Converts an expression to LaTeX. Not safe to apply to prose."""
    text = re.sub(r"(?<=\d)(?:\\,| )(?=\d{3}(?!\d))", "", plain_numbers(text))  # as in 1 000
    text = re.sub(r"(?<=\d) ?x ?(?=10\^)", r"\\times ", text)
    text = re.sub(r"^(\d+) (\d+/\d+)$", r"\1+\2", text)
    for symbol, latex in _SYMBOLS.items():
        text = text.replace(symbol, latex)
    text = re.sub("[⁰¹²³⁴⁵⁶⁷⁸⁹⁻]+", lambda match: f"^{{{match[0].translate(_SUPERSCRIPTS)}}}", text)
    text = re.sub(r"(?i)(?<![\\a-zA-Z])(?:infinity|infty|inf|oo)(?![a-zA-Z])", r"\\infty ", text)
    text = re.sub(r"(?<=[)\]])\s*U\s*(?=[(\[])", r" \\cup ", text)
    text = re.sub(r"(?<![\\a-zA-Z])sqrt\s*(\d+(?:\.\d+)?)", r"sqrt(\1)", text)
    text = _with_braces(re.sub(r"(?<![\\a-zA-Z])sqrt", r"\\sqrt", text))
    text = re.sub(r"\^(-?\d+(?:\.\d+)?)", r"^{\1}", text)
    return _NAMES.sub(r"\\\1 ", text).strip()


def as_words(text: str) -> str | None:
    """Lower-cases a verbal answer such as `\\text{New York}`; None for maths. As LaTeX, `no` equals `on`."""
    bare = re.sub(rf"{_TEXT}([^{{}}]*)\}}", r"\1", text).replace("\\ ", " ").strip("$*.!\"' ")
    if not re.fullmatch(r"[^\W\d_]{2,}(?:[ ',-]+[^\W\d_]+)*", bare):
        return None
    words = " ".join(bare.casefold().split())
    is_short = words.isascii() and max(map(len, re.findall(r"\w+", words))) < 3 and words not in _SHORT_WORDS
    is_algebra = is_short or re.fullmatch(_MATHS_NAMES, bare) or re.match(r"(sin|cos|tan|log) \w$", bare)
    return None if is_algebra and not re.search(_TEXT, text) else words


def number_in_words(words: str) -> int | None:
    """Parses `twenty-one` or `two hundred and five`. Returns None if the words are not a number."""
    total = current = 0
    for word in re.split(r"(?:[ ,-]|\band\b)+", words):
        if word in _NUMBER_WORDS:
            value = _NUMBER_WORDS[word]
            if current % (10 if value < 10 and current % 100 >= 20 else 100):  # as in "two three"
                return None
            current += value
        elif word == "hundred" and current:
            current *= 100
        elif word in _SCALES and current:
            total, current = total + current * 10 ** _SCALES[word], 0
        else:
            return None
    return total + current


def in_base(text: str) -> tuple[str, str] | None:
    """The digits and the base of `101_2`, `101₂` or `0b101`. Math-Verify would ignore the base."""
    text = re.sub("[₀-₉]+", lambda match: f"_{match[0].translate(_SUBSCRIPTS)}", text.strip("$ "))
    text = re.sub(r"(?<=_\{\\text\{)[a-z]+", lambda match: str(_NUMBER_WORDS.get(match[0], match[0])), text)
    if re.fullmatch(r"0x[\dA-Fa-f]+|0b[01]+|0o[0-7]+", text):
        return text[2:].upper(), _BASE_PREFIXES[text[:2]]
    if not (match := _BASE.fullmatch(text)):
        return None
    digits, base = match[1], match[2] or match[3]
    is_numeral = all(int(digit, 36) < int(base) for digit in re.findall(r"\w", digits))
    return (digits.upper(), base) if is_numeral else None


def _expand_scale(match: re.Match[str]) -> str:
    value = Decimal(match[1].replace(",", "")).scaleb(_SCALES[(match[2] or match[3]).lower()])
    return format(value.normalize(), "f")


def _with_braces(text: str) -> str:
    """Replaces the parentheses of `\\sqrt(...)` and `^(...)` with braces."""
    characters, opened = list(text), []
    for index, character in enumerate(text):
        if character == "(":
            opened.append(index)
        elif character == ")" and opened:
            start = opened.pop()
            if text[max(0, start - 8) : start].rstrip().endswith((r"\sqrt", "^")):
                characters[start], characters[index] = "{", "}"
    return "".join(characters)
