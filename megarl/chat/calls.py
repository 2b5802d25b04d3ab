"""Finds the tool calls in a text, in any of the formats that models write."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from megarl.chat.formats import FORMATS
from megarl.chat.formats.values import json_at, json_calls
from megarl.chat.message import Json, ToolCall

_ANY_OPENING = re.compile("|".join(dict.fromkeys(each.OPENING.pattern for each in FORMATS)))
_BARE_OPENING = re.compile(r'(?:\[\s*)?\{\s*"')
_NAMES_ARGUMENTS = re.compile('"(arguments|parameters)"')
_MOST_TRIES = 20  # at calls that turn out malformed, each of which may read to the end of the text


@dataclass(frozen=True)
class CallSpan:
    """A stretch of text that holds calls, or that begins like a call and is malformed."""

    start: int
    end: int
    calls: Sequence[ToolCall]  # none if it is malformed
    is_marked: bool = True  # else it is bare JSON, which may also be an answer


def call_spans(text: str, tools: Sequence[Json] = ()) -> list[CallSpan]:
    """In order. Each call is parsed from its opening on, so its arguments may hold any tag."""
    marked, bare = list(_marked_spans(text, tools)), _bare_span(text)
    if bare and (not marked or (bare.calls and bare.start < marked[0].start)):
        return [bare]  # any marker is inside its arguments
    return marked


def _marked_spans(text: str, tools: Sequence[Json]) -> Iterator[CallSpan]:
    position = malformed = 0
    while malformed < _MOST_TRIES and (found := _ANY_OPENING.search(text, position)):
        openings = ((each, each.OPENING.match(text, found.start())) for each in FORMATS)
        parsed = next(
            filter(None, (each.read(text, opening, tools) for each, opening in openings if opening)), None
        )
        position, malformed = parsed.end if parsed else found.end(), malformed + (not parsed)
        yield CallSpan(found.start(), position, parsed.calls if parsed else ())


def _bare_span(text: str) -> CallSpan | None:
    """Without a marker, JSON is a call only if it ends the text, and has both a name and arguments."""
    if not ('"name"' in text and _NAMES_ARGUMENTS.search(text)):
        return None
    last = len(text.rstrip(" ,;\t\r\n"))
    for opening in islice(_BARE_OPENING.finditer(text), _MOST_TRIES):
        parsed = json_calls(text, opening.start())
        if parsed and parsed.end == last and _NAMES_ARGUMENTS.search(text, opening.start()):
            return CallSpan(opening.start(), last, parsed.calls, is_marked=False)
    first = len(text) - len(text.lstrip())
    is_broken = _BARE_OPENING.match(text, first) and not json_at(text, first)
    return CallSpan(first, first, (), is_marked=False) if is_broken else None
