"""Describes a format of tool calls as regular expressions, from which a reply's grammar is built."""

from dataclasses import dataclass

GAP = r"[ \n]{0,2}"  # templates of one format differ in their line breaks


@dataclass(frozen=True)
class XmlArguments:
    """Arguments in tags. A string stands in them as it is, and any other value as JSON."""

    key: str  # up to the value, with `KEY` for the argument's name
    closing: str  # the tag after the value, as plain text
    padding: str = ""  # between the value and that tag


@dataclass(frozen=True)
class QuotedArguments:
    """Arguments like JSON, but with bare keys, and with strings unescaped between two `quote` tokens."""

    quote: str


@dataclass(frozen=True)
class CallPattern:
    """What follows a format's `OPENING`. With `between`, one opening may have several calls."""

    head: str  # up to the arguments, with `NAME` for the tool's name
    tail: str = ""  # after the arguments
    arguments: XmlArguments | QuotedArguments | None = None  # None is JSON
    first: str = ""  # before the first call
    between: str | None = None
    last: str = ""  # after the last call


def json_call(first: str = "", between: str | None = None, last: str = "") -> CallPattern:
    """The pattern of a JSON object with a name and arguments."""
    return CallPattern(GAP + r'\{"name": ?"NAME", ?"arguments": ?', r"\}", None, first, between, last)
