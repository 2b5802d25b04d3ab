"""Writes the pieces of a grammar in llguidance's dialect of Lark.

Its lexer is greedy and never backtracks. So free text shares a terminal with the marker that ends it.
"""

import json
import re

from megarl.chat.message import Json

ANY_TEXT = "/(?s:.*)/"
# llguidance sees at once that the complement of this is empty. For `ANY_TEXT` it would search, and give up.
_ANY_BYTES = r"(~/[^\s\S]/)"
# By default, text that the grammar forces would be allowed only as the tokenizer splits it.
_OPTIONS = '%llguidance {"no_forcing": true}'
# Without a limit on white space, a weak model may never end its JSON.
_JSON_OPTIONS = {"whitespace_pattern": r"[ \n\t]{1,40}", "json_allow_general_unicode_escapes": True}


class Rules:
    """A grammar under construction. Equal definitions share one name."""

    def __init__(self) -> None:
        self._names: dict[str, str] = {}
        self._lines: list[str] = []

    def terminal(self, definition: str) -> str:
        return self._named("T", definition)

    def rule(self, definition: str) -> str:
        return self._named("r", definition)

    def json(self, schema: Json) -> str:
        return self.rule("%json " + json.dumps(schema | {"x-guidance": _JSON_OPTIONS}))

    def reserve(self) -> str:
        """The name of a rule that may refer to itself, and that `define` completes."""
        name = f"r{len(self._names)}"
        self._names[name] = name
        return name

    def define(self, name: str, definition: str) -> None:
        self._lines.append(f"{name}: {definition}")

    def grammar(self, start: str) -> str:
        return "\n".join([_OPTIONS, f"start: {start}", *self._lines]) + "\n"

    def _named(self, prefix: str, definition: str) -> str:
        if (key := prefix + " " + definition) not in self._names:
            self._names[key] = f"{prefix}{len(self._names)}"
            self.define(self._names[key], definition)
        return self._names[key]


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""


def regex(pattern: str) -> str:
    """`\\d` and `\\w` are ASCII, as in JSON Schema. An empty pattern gives nothing."""
    from llguidance import regex_to_lark

    return f"/{regex_to_lark(pattern, 'dw')}/" if pattern else ""


def filled(pattern: str, slot: str, text: str) -> str:
    """The regular expression `pattern`, with the plain `text` in the place of `slot`."""
    return regex(pattern.replace(slot, re.sub(r"[][\\.+*?(){}|^$]", r"\\\g<0>", text)))


def without(pattern: str) -> str:
    """Any text in which the regular expression `pattern` does not occur."""
    return f"{ANY_TEXT} & ~({_ANY_BYTES} {regex(pattern)} {_ANY_BYTES})"


def either(options: list[str]) -> str:
    return "(" + " | ".join(dict.fromkeys(options)) + ")"


def embedded(schema: Json, name: str) -> Json:
    """`schema`, with its references changed to work once it is stored under `$defs/name`."""
    return dict(json.loads(json.dumps(schema).replace('"$ref": "#', f'"$ref": "#/$defs/{name}')))
