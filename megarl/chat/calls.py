"""Finds the tool calls in a text, in any of the formats that models write."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from megarl.chat.formats import FORMATS, CallFormat, llama
from megarl.chat.formats.values import ParsedCalls, json_at, json_calls, typed_call
from megarl.chat.message import Json, ToolCall

ANY_OPENING = re.compile("|".join(dict.fromkeys(syntax.OPENING.pattern for syntax in FORMATS)))
_BARE_OPENING = re.compile(r'(?:\[\s*)?\{\s*"')
_NAMES_ARGUMENTS = re.compile('"(arguments|parameters)"')
_MAX_MALFORMED = 20  # parses that may fail, as each can scan to the end of the text


@dataclass(frozen=True)
class CallSpan:
    """A stretch of text that holds calls, or that begins like a call and is malformed."""

    start: int
    end: int
    calls: Sequence[ToolCall]  # none if it is malformed
    is_marked: bool = True  # False for bare JSON, which may also be an answer


def call_spans(text: str, tools: Sequence[Json] = ()) -> list[CallSpan]:
    """The spans, in order. A call is parsed from its opening marker on, so its arguments may hold any tag."""
    marked, bare = list(_marked_spans(text, tools)), _bare_span(text)
    if bare and (not marked or (bare.calls and bare.start < marked[0].start)):
        return [bare]  # any marker lies inside the bare call's arguments
    return marked


def format_of(text: str) -> CallFormat:
    """The format of the first call in `text`. A call without a marker is in Llama's."""
    for marker in ANY_OPENING.finditer(text):
        if found := _calls_at(text, marker.start()):
            return found[0]
    return llama


def _calls_at(text: str, start: int) -> tuple[CallFormat, ParsedCalls] | None:
    """The first format that can parse the calls whose opening marker is at `start`, and those calls."""
    for syntax in FORMATS:
        if (opening := syntax.OPENING.match(text, start)) and (parsed := syntax.read(text, opening.end())):
            return syntax, parsed
    return None


def _marked_spans(text: str, tools: Sequence[Json]) -> Iterator[CallSpan]:
    position = malformed = 0
    while malformed < _MAX_MALFORMED and (marker := ANY_OPENING.search(text, position)):
        if found := _calls_at(text, marker.start()):
            _, parsed = found
            calls = [call if parsed.is_typed else typed_call(call, tools) for call in parsed.calls]
            span = CallSpan(marker.start(), parsed.end, calls)
        else:
            span, malformed = CallSpan(marker.start(), marker.end(), ()), malformed + 1
        position = span.end
        yield span


def _bare_span(text: str) -> CallSpan | None:
    """Without a marker, JSON is a call only if it ends the text, and has both a name and arguments."""
    if not ('"name"' in text and _NAMES_ARGUMENTS.search(text)):
        return None
    last = len(text.rstrip(" ,;\t\r\n"))
    for opening in islice(_BARE_OPENING.finditer(text), _MAX_MALFORMED):
        parsed = json_calls(text, opening.start())
        if parsed and parsed.end == last and _NAMES_ARGUMENTS.search(text, opening.start()):
            return CallSpan(opening.start(), last, parsed.calls, is_marked=False)
    first = len(text) - len(text.lstrip())
    is_broken = _BARE_OPENING.match(text, first) and not json_at(text, first)
    return CallSpan(first, first, (), is_marked=False) if is_broken else None
