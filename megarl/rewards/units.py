"""Splits the unit off a final answer, without mistaking a variable for one, and compares units."""

import re
from dataclasses import dataclass

# `;` and newlines separate units. The first spelling is canonical. Words match in any case, and in plural.
_UNITS = """
    mm millimeter millimetre; cm centimeter centimetre; dm decimeter decimetre; m meter metre
    km kilometer kilometre; nm nanometer nanometre; in inch inches; ft foot feet; yd yard; mi mile
    mg milligram; g gm gram; kg kilogram kilo; oz ounce; lb lbs pound £; ton tonne
    ml mL milliliter millilitre cc; l L liter litre; gal gallon; quart; pint; cup; acre; hectare
    ms millisecond; s sec second; min minute; h hr hrs hour; day; week; month; yr year
    am AM a.m a.m. A.M A.M.; pm PM p.m p.m. P.M P.M.
    $ dollar usd; cent ¢; € euro; ₹ rupee; ¥ yen yuan
    ° deg degree; rad radian; C celsius; F fahrenheit; K kelvin
    N newton; J joule; kJ kilojoule; W watt; kW kilowatt; V volt; A amp ampere; ohm; Hz hertz; Pa pascal; mol
    kPa; MPa; atm; cal calorie; kcal; kWh; mW; MW; mA; mV; kHz; MHz; GHz; mmol; kB KB; MB; GB; TB
    ns nanosecond; decade; century centuries
"""
_NAMES = {name: names[0] for unit in re.split("[;\n]", _UNITS) if (names := unit.split()) for name in names}
_COMPOUNDS = {"mph": "mi / h", "kph": "km / h", "kmph": "km / h", "kmh": "km / h"}
_POWERS = {"square": "2", "sq": "2", "cubic": "3", "cu": "3"}
_SAFE_LETTERS = set("mglLsh")  # units after a number and a space; other letters are variables
_SAFE_PAIRS = {"cm", "km", "mm", "kg", "ft", "lb", "oz", "am", "pm"}  # need no space, unlike `2mg`
_PLURALS = {"people", "men", "women", "children", "teeth", "sheep", "fish"}
_REMARKS = {"total", "each", "more", "left", "only", "exactly", "approximately", "unit", "units"}
_PART_OF_THE_VALUE = re.compile(
    r"\b(half|halves|(dozen|hundred|thousand|[mb]illion)s?|percent\w*|squared|cubed|factorial|plus|minus|less)\b"
    r"|\b(third|fifth|tenth|hundredth|thousandth)(s|$| of)\b|\bquarters? of\b|\btimes (?!an? |per )|\bcos\b"
)

_GROUP = r"\\(?:text|textrm|textnormal|mathrm|mbox)\s*\{((?:[^{}]|\^\{-?\d\})*)\}"
_SPACING = r"\s|\\[,;:! ]|~"
_DEGREE = r"\^\s*\{?\\circ\}?|\\degree|°"
_ENDS_A_VALUE = re.compile(r"[\d})π]|\\?pi\b|\b[a-zA-Z]\b")
_TOKEN = re.compile(r"[aApP]\.[mM]\.?|[^\W\d_²³]+|\^\{?-?[123]\}?|[/°¢€£²³]|\S")
_CURRENCY = re.compile(r"\\\$|^\$(?!.*\$)|[€£¥₹]")
_PLAIN_NUMBER = r"-?[\d.,]+(?:e-?\d+|\s*\\(?:times|cdot)\s*10\^\{?-?\d+\}?)?"
_POWER = r"\^\{?-?\d\}?|[²³]"
_MAX_UNIT_CHARS = 60


@dataclass(frozen=True)
class Quantity:
    """A value and its unit."""

    value: str
    unit: tuple[str, ...] = ()  # such as ("km", "/", "h"), or ("apple",)
    may_be_variable: bool = False  # as in `2 h`


def split_unit(text: str, expected: tuple[str, ...] = ()) -> Quantity:
    """Splits off the unit. A letter that is usually a variable, as in `5m`, is a unit only if `expected`."""
    text = text.strip()
    bare = re.sub(r"^\$+(.*?)(?<!\\)\$+\.?$|^\\\((.*)\\\)$|^\\\[(.*)\\\]$", r"\1\2\3", text, flags=re.DOTALL)
    for ending in _ENDS_A_VALUE.finditer(bare, max(0, len(bare) - _MAX_UNIT_CHARS)):
        value, rest = bare[: ending.end()], bare[ending.end() :].rstrip()
        is_whole = value.count("{") == value.count("}") and re.search(r"\d|pi|π", value)
        if is_whole and rest and (quantity := _as_quantity(value, rest, expected)):
            return quantity
    currency = _CURRENCY.search(text)
    return Quantity(text, (_NAMES[currency[0][-1]],) if currency else ())


def leading_unit(prose: str) -> str:
    """The unit of measurement at the start of `prose` (the words after a number), as written, or ""."""
    words = prose[:_MAX_UNIT_CHARS].split(" ")[:5]
    for count in range(len(words), 0, -1):
        written = " ".join(words[:count]).rstrip(".,;:!?*$) \n")
        is_preposition = written.endswith(" in") and count < len(words)
        if not is_preposition and _canonical_unit(_tokens(written)) and split_unit("1" + written).unit:
            return written
    return ""


def agree(first: tuple[str, ...], second: tuple[str, ...]) -> bool:
    """Whether two units are compatible. Either may be missing, and `degrees` matches both C and F."""
    both = {first, second}
    is_a_price = ("$",) in both and first[:1] == second[:1]  # `$5` and `5 dollars per hour`
    return len(both - {()}) <= 1 or is_a_price or (("°",) in both and bool(both & {("C",), ("F",)}))


def _as_quantity(value: str, rest: str, expected: tuple[str, ...]) -> Quantity | None:
    tokens = _tokens(rest)
    unit, is_spaced = _canonical_unit(tokens), bool(re.match(_SPACING, rest))
    if unit and (re.match(rf"(?:{_SPACING})*(?:{_GROUP}|{_DEGREE})", rest) or not tokens[0].isalpha()):
        return Quantity(value, unit)
    if unit:
        first = tokens[0]
        is_plain = re.fullmatch(_PLAIN_NUMBER, value.rpartition("=")[2].strip())
        has_variables = re.search(r"(?<![\\a-zA-Z])(?!pi|sqrt)[a-zA-Z]", value.rpartition("=")[2])
        if len(first) == 1:
            is_unit = is_spaced and bool(is_plain) and first in _SAFE_LETTERS
        else:
            is_unit = len(first) > 2 or first in _SAFE_PAIRS or (is_spaced and not has_variables)
        return Quantity(value, unit, may_be_variable=len(first) == 1) if is_unit or unit == expected else None
    return _with_unlisted_unit(value, rest)


def _with_unlisted_unit(value: str, rest: str) -> Quantity | None:
    """Reads `rest` as a counted noun, such as `apples`, or as a unit that the table lacks."""
    starts_as_text = re.match(rf"(?:{_SPACING})*{_GROUP}", rest)
    is_text = starts_as_text and re.fullmatch(rf"(?:{_SPACING}|{_GROUP}|{_POWER}|/)+\.?", rest)
    tokens = _tokens(rest.replace("\\cdot", " "))
    words = [token for token in tokens if token.isalpha()]
    punctuation = r"[/.()'-]|" + _POWER if is_text else "/"
    if not words or not all(token.isalpha() or re.fullmatch(punctuation, token) for token in tokens):
        return None
    if _PART_OF_THE_VALUE.search(" ".join(words).lower()) or len("".join(words)) < 2:
        return None
    last = words[-1].lower()
    is_plural = last in _PLURALS or bool(re.fullmatch(r"\w*[aeiou]\w*s", last) and len(last) > 3)
    is_noun = is_plural or (value.strip() == "1" and bool(re.fullmatch(r"(?=.*[aeiou])\w{4,}", last)))
    if not (is_text or (re.match(_SPACING, rest) and is_noun and min(map(len, tokens)) > 2)):
        return None
    if last in _REMARKS or not (is_plural or len(words) == 1):
        return Quantity(value)
    return Quantity(value, (re.sub("e?s?$", "", last) if len(last) > 3 else words[-1],))


def _tokens(rest: str) -> list[str]:
    plain = re.sub(_SPACING, " ", re.sub(_GROUP, r" \1 ", re.sub(_DEGREE, "°", rest))).strip()
    return _TOKEN.findall(plain if plain.lower().endswith(".m.") else plain.removesuffix("."))


def _canonical_unit(tokens: list[str]) -> tuple[str, ...]:
    """The unit in canonical spelling. Empty unless the tokens are known units, powers and `/`."""
    unit: list[str] = []
    power = ""
    for token in tokens:
        word = token.lower() if len(token) > 2 else token
        singular = word.removesuffix("s") if len(word) > 3 else word
        name = _NAMES.get(token) or _NAMES.get(word) or _NAMES.get(singular)
        expects_name = not unit or unit[-1] == "/"
        if word in _POWERS and expects_name:
            power = _POWERS[word]
        elif word in _COMPOUNDS and not unit:
            unit = _COMPOUNDS[word].split()
        elif name and expects_name:
            unit, power = [*unit, name + power], ""
        elif name in ("C", "F") and unit == ["°"]:
            unit = [str(name)]
        elif word in ("/", "per") and not expects_name:
            unit.append("/")
        elif not expects_name and (token[0] in "^²³" or word in ("squared", "cubed")):
            unit[-1] += {"²": "2", "³": "3", "squared": "2", "cubed": "3"}.get(word, word.strip("^{}"))
        else:
            return ()
    return () if power or unit[-1:] == ["/"] else tuple(unit)
