"""Separates a reply's reasoning from its answer: in `<think>` tags, or in Gemma 4's or gpt-oss's channels."""

import re
from dataclasses import dataclass

from megarl.chat.calls import call_spans
from megarl.chat.formats import harmony


@dataclass(frozen=True)
class ReasoningTags:
    """What a model writes around its reasoning."""

    open: str
    close: str


THINK = ReasoningTags("<think>", "</think>")
THOUGHT_CHANNEL = ReasoningTags("<|channel>thought", "<channel|>")
_OPENINGS, _CLOSINGS = (THINK.open, THOUGHT_CHANNEL.open), (THINK.close, THOUGHT_CHANNEL.close)
_TAG = re.compile("|".join(map(re.escape, (*_OPENINGS, *_CLOSINGS))))


def tags_in(text: str) -> ReasoningTags:
    """The tags that a reply or a chat template uses."""
    return THOUGHT_CHANNEL if THOUGHT_CHANNEL.open in text or THOUGHT_CHANNEL.close in text else THINK


def after_thinking(text: str) -> str:
    """The text after the last block of reasoning. It is empty if the reasoning never ends."""
    if harmony.is_framed(text):
        return harmony.split_analysis(text)[1]
    tags = _tags(text)
    start = max((tag.end() for tag in tags if tag[0] in _CLOSINGS), default=0)
    end = next((tag.start() for tag in tags if tag.start() >= start), len(text))
    return text[start:end]


def split_reasoning(text: str, starts_inside: bool) -> tuple[str, str]:
    """Returns a reply's leading reasoning and the rest. With `starts_inside`, the prompt has opened it."""
    if harmony.is_framed(text):
        return harmony.split_analysis(text)
    if not (starts_inside or text.lstrip().startswith(_OPENINGS)):
        return "", text
    closing = next((tag for tag in _tags(text) if tag[0] in _CLOSINGS), None)
    reasoning, rest = (text[: closing.start()], text[closing.end() :]) if closing else (text, "")
    return reasoning.strip().removeprefix(tags_in(reasoning).open).strip(), rest.lstrip()


def closes_reasoning(text: str) -> bool:
    return any(tag[0] in _CLOSINGS for tag in _tags(text))


def ends_inside_reasoning(text: str) -> bool:
    return any(tag[0] in _OPENINGS for tag in _tags(text)[-1:])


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
