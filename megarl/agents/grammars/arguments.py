"""The grammar of a tool's arguments, for formats that do not write them as JSON.

llguidance compiles every value that is written as JSON. This module covers the tags around the values, and
strings, which these formats leave unescaped. It allows a subset of the valid arguments: properties come in
a fixed order, and an object that declares some has no others. A schema must have compiled as JSON before,
which shows that it is well formed, and that the branches of each `oneOf` exclude one another.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from megarl.agents.grammars.lark import ANY_TEXT, Rules, either, embedded, filled, literal, regex, without
from megarl.chat.formats.patterns import QuotedArguments, XmlArguments
from megarl.chat.formats.values import JSON_TYPES, referenced
from megarl.chat.message import Json

_ANY_KEY = r"[\w.$@-]+"
_ALL_TYPES = ["string", "number", "boolean", "null", "array", "object"]
_STRUCTURE = {"$ref", "anyOf", "oneOf", "allOf"}
_OF_TYPE = {
    "string": {"pattern", "minLength", "maxLength"},
    "array": {"items", "minItems", "maxItems"},
    "object": {"properties", "required", "additionalProperties"},
}
_OTHER_ASSERTIONS = {
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "not", "if", "contains"),
    *("prefixItems", "additionalItems", "unevaluatedItems", "uniqueItems", "minProperties", "maxProperties"),
    *("patternProperties", "propertyNames", "unevaluatedProperties", "dependentRequired", "dependentSchemas"),
    "dependencies",
}
_ASSERTIONS = _STRUCTURE.union({"type", "enum", "const"}, _OTHER_ASSERTIONS, *_OF_TYPE.values())
_MAX_REFERENCES = 32  # in a row, as a schema may be nothing but a reference to itself
# How a text begins that the parser of XML may take for another type, if the schema allows that type too.
_NUMBER, _CONTAINER = r"[-+.0-9(]", r"[\[{(]"
_BEGINNINGS = {"integer": _NUMBER, "number": _NUMBER, "array": _CONTAINER, "object": _CONTAINER}
# Qwen's templates write these values as Python does.
_IN_PYTHON: dict[str, list[Any]] = {"boolean": [True, False], "null": [None]}


def xml_rule(rules: Rules, notation: XmlArguments, schema: Json) -> str:
    closing = literal(notation.padding + notation.closing)

    def value(of_value: Any) -> str:
        options = list(_options(of_value, schema)) if _asserts(of_value) else [{"type": "string"}]
        others = [option for option in options if option["type"] != "string"]
        limited = [option for option in others if _asserts(option) != {"type"}]
        taken = sorted({_BEGINNINGS[option["type"]] for option in limited if option["type"] in _BEGINNINGS})
        unambiguous = "".join(" & ~" + regex(rf"\s*{beginning}(?s:.*)") for beginning in taken)
        choices = []
        for option in options:
            if option["type"] == "string":
                choices.append(
                    rules.terminal(f"({_string(option, notation.closing)}{unambiguous}) {closing}")
                )
            for constant in _IN_PYTHON.get(option["type"], []):
                if option.get("const", constant) == constant:
                    choices.append(rules.terminal(f"{literal(str(constant))} {closing}"))
        if others:
            as_json = {"$defs": {"root": embedded(schema, "root")}} | embedded({"anyOf": others}, "root")
            choices.append(f"{rules.json(as_json)} {closing}")
        return either(choices)

    def arguments(option: Json) -> str:
        declared, required, extra = _properties(option)
        if extra is not None:
            return f"({regex(notation.key.replace('KEY', _ANY_KEY))} {value(extra)})*"
        return " ".join(
            f"({filled(notation.key, 'KEY', key)} {value(of_value)})" + ("" if key in required else "?")
            for key, of_value in declared.items()
        )

    return rules.rule(either([rules.rule(arguments(option) or '""') for option in _objects(schema)]))


class QuotedValues:
    """The rules for one schema's values, in a notation with bare keys and quote tokens."""

    def __init__(self, rules: Rules, notation: QuotedArguments, root: Json) -> None:
        self._rules, self._quote, self._root = rules, notation.quote, root
        self._known: dict[str, str] = {}  # the rule of each schema

    def arguments(self) -> str:
        return self._value({"anyOf": _objects(self._root)})

    def _value(self, schema: Any) -> str:
        if (key := json.dumps(schema)) not in self._known:
            self._known[key] = name = self._rules.reserve()
            self._rules.define(name, either(list(map(self._typed, _options(schema, self._root)))))
        return self._known[key]

    def _typed(self, option: Json) -> str:
        quote = literal(self._quote)
        match option["type"]:
            case "string":
                return f"{quote} " + self._rules.terminal(f"({_string(option, self._quote)}) {quote}")
            case "array" | "object" if "const" in option:
                return literal(self._written(option["const"]))
            case "array":
                return f'"[" {self._items(option)} "]"'
            case "object":
                return f'"{{" {self._members(option)} "}}"'
        return self._rules.json(option)

    def _written(self, value: Any) -> str:
        if isinstance(value, dict):
            return "{" + ",".join(f"{key}:{self._written(item)}" for key, item in value.items()) + "}"
        if isinstance(value, list):
            return "[" + ",".join(map(self._written, value)) + "]"
        return self._quote + value + self._quote if isinstance(value, str) else json.dumps(value)

    def _items(self, option: Json) -> str:
        _refuse_others(option)
        least, most = option.get("minItems", 0), option.get("maxItems")
        if most == 0 or option.get("items") is False:
            return ""
        item = self._value(option.get("items", {}))
        further = f'("," {item}){{{max(least - 1, 0)},{"" if most is None else most - 1}}}'
        return f"({item} {'' if most == 1 else further})" + ("" if least else "?")

    def _members(self, option: Json) -> str:
        declared, required, extra = _properties(option)
        if extra is not None:
            member = f"{regex(_ANY_KEY + ':')} {self._value(extra)}"
            return f'({member} ("," {member})*)?'
        first = following = ""  # the members from some key on: as the object's first, and after another
        for key in sorted(declared, key=str.lower, reverse=True):  # the template sorts them
            member = f"{literal(key + ':')} {self._value(declared[key])} {following}"
            if key in required:
                first, following = self._rules.rule(member), self._rules.rule(f'"," {member}')
            else:
                first = self._rules.rule(f"{member} | {first}" if first else f"({member})?")
                later = f'"," {member}'
                following = self._rules.rule(f"{later} | {following}" if following else f"({later})?")
        return first


def _asserts(schema: Any) -> set[str]:
    """The schema's keywords that limit a value."""
    return _ASSERTIONS & schema.keys() if isinstance(schema, dict) else set()


def _objects(schema: Json) -> list[Json]:
    if objects := [option for option in _options(schema, schema) if option["type"] == "object"]:
        return objects
    raise ValueError("a tool's parameters must be an object")


def _options(schema: Any, root: Json, references: int = 0) -> Iterator[Json]:
    """Alternatives that each have one `type`, and at most one `const`."""
    if references > _MAX_REFERENCES:
        raise ValueError("a part of the schema allows no value")
    if schema is False:
        return
    asserted = _asserts(schema)
    schema = schema if isinstance(schema, dict) else {}
    if keyword := min(asserted & _STRUCTURE, default=None):
        if keyword == "allOf" and len(schema[keyword]) > 1:
            raise _unenforced(keyword)
        beside = {name: schema[name] for name in asserted - {keyword}}
        for option in [_target(schema["$ref"], root)] if keyword == "$ref" else schema[keyword]:
            own = option if isinstance(option, dict) else {}
            if clashing := [name for name in beside if own.get(name, beside[name]) != beside[name]]:
                raise _unenforced(f"{keyword} together with {clashing[0]}")
            yield from _options(option is not False and own | beside, root, references + 1)
        return
    named = schema.get("type", "string" if asserted & _OF_TYPE["string"] else _ALL_TYPES)
    kinds = named if isinstance(named, list) else [named]
    if not asserted & {"enum", "const"}:
        yield from (schema | {"type": kind} for kind in kinds)
        return
    rest = {keyword: schema[keyword] for keyword in asserted - {"enum", "const"}}
    for value in [schema["const"]] if "const" in schema else schema["enum"]:
        if kind := next((kind for kind in _types_of(value) if kind in kinds), None):
            yield rest | {"type": kind, "const": value}


def _types_of(value: Any) -> tuple[str, ...]:
    return ("integer", "number") if type(value) is int else (JSON_TYPES[type(value)],)


def _target(reference: str, root: Any) -> Any:
    if (target := referenced(reference, root)) is None:
        raise _unenforced(f"the reference {reference[:100]}")
    return target


def _properties(option: Json) -> tuple[Json, list[str], Any]:
    """The declared properties, the required ones, and the schema of any other if none is declared."""
    _refuse_others(option)
    required, extra = option.get("required", []), option.get("additionalProperties", {})
    declared = {key: schema for key, schema in option.get("properties", {}).items() if schema is not False}
    declared |= {key: extra for key in required if key not in declared}
    for key in declared:
        if not re.fullmatch(f"{_ANY_KEY}( {_ANY_KEY})*", key):
            raise _unenforced(f"the property name {key[:100]!r}")
    return declared, required, None if declared or extra is False else extra


def _string(option: Json, closing: str) -> str:
    """A string that is written unescaped, and so cannot hold the `closing` that ends it."""
    limits = [without(re.sub(r"\|", r"\\|", closing))]
    if "const" in option:
        limits.append(literal(option["const"]) or '""')
    if {"minLength", "maxLength"} & option.keys():
        limits.append(regex(f"(?s:.{{{option.get('minLength', 0)},{option.get('maxLength', '')}}})"))
    if pattern := option.get("pattern"):
        inner = re.sub(r"^\^|(?<!\\)\$$", "", pattern)  # `^a|b$` becomes stricter, which is still valid
        before, after = pattern.startswith("^"), len(inner) < len(pattern.removeprefix("^"))
        limits.append(
            f"({'' if before else ANY_TEXT} {regex(inner) or ANY_TEXT} {'' if after else ANY_TEXT})"
        )
    return " & ".join(limits)


def _refuse_others(option: Json) -> None:
    if others := option.keys() & (_OTHER_ASSERTIONS | {"const"}):
        raise _unenforced(min(others))


def _unenforced(what: str) -> ValueError:
    return ValueError(f"{what} cannot be enforced in this model's format of tool calls")
