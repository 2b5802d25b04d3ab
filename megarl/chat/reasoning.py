"""Separates a reply's reasoning from its answer, for `<think>` tags and gpt-oss's analysis channel."""

import re

from megarl.chat.calls import call_spans
from megarl.chat.formats import harmony

OPEN, CLOSE = "<think>", "</think>"
_TAG = re.compile(f"{OPEN}|{CLOSE}")


def after_thinking(text: str) -> str:
    """The text after the last block of reasoning. It is empty if the reasoning never ends."""
    if analysis := harmony.ANALYSIS.match(text):
        return text[analysis.end() :].removeprefix(harmony.FINAL)
    tags = _tags(text)
    start = max((tag.end() for tag in tags if tag[0] == CLOSE), default=0)
    end = next((tag.start() for tag in tags if tag.start() >= start), len(text))
    return text[start:end].removeprefix(harmony.FINAL)


def split_reasoning(text: str, starts_inside: bool) -> tuple[str, str]:
    """Returns a reply's leading reasoning and the rest. With `starts_inside`, the prompt has opened it."""
    if analysis := harmony.ANALYSIS.match(text):
        return analysis[1], text[analysis.end() :].removeprefix(harmony.FINAL)
    if not (starts_inside or text.lstrip().startswith(OPEN)):
        return "", text.removeprefix(harmony.FINAL)
    closing = next((tag for tag in _tags(text) if tag[0] == CLOSE), None)
    reasoning, rest = (text[: closing.start()], text[closing.end() :]) if closing else (text, "")
    return reasoning.strip().removeprefix(OPEN).strip(), rest.lstrip()


def closes_reasoning(text: str) -> bool:
    return any(tag[0] == CLOSE for tag in _tags(text))


def ends_inside_reasoning(text: str) -> bool:
    return any(tag[0] == OPEN for tag in _tags(text)[-1:])


def has_tags(text: str) -> bool:
    return bool(_TAG.search(text))


def between_tags(text: str) -> list[str]:
    """Splits the text at the reasoning tags, which templates rewrite."""
    return _TAG.split(text)


def _tags(text: str) -> list[re.Match[str]]:
    """The reasoning tags in the text. One inside a tool call's arguments is data, and does not count."""
    if not (tags := list(_TAG.finditer(text))):
        return []
    calls = [span for span in call_spans(text) if span.calls]
    return [tag for tag in tags if not any(span.start <= tag.start() < span.end for span in calls)]
