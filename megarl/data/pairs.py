"""Reads a row of preferences, in TRL's shapes: the prompt explicit or implied, as text or as messages."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass

from megarl.chat.message import Message
from megarl.data.limits import BadRow

SIDES = ("chosen", "rejected")
_SPEAKER = re.compile(r"(?:^|\n\n)(Human|Assistant): ?")  # as in Anthropic's hh-rlhf


@dataclass(frozen=True)
class Pair:
    """A prompt, and two ways in which the conversation goes on."""

    prompt: list[Message]
    chosen: list[Message]
    rejected: list[Message]


def split_pair(prompt: Sequence[Message], chosen: Sequence[Message], rejected: Sequence[Message]) -> Pair:
    """Moves what both sides begin with into the prompt, unless it repeats the prompt."""
    for name, side in zip(SIDES, (chosen, rejected), strict=True):
        if side[-1].role != "assistant":
            raise BadRow(
                f"{name!r} must end with the assistant's reply, not with a message of the {side[-1].role}"
            )
    common = 0
    while common < min(len(chosen), len(rejected)) - 1 and chosen[common] == rejected[common]:
        common += 1
    shared = list(chosen[:common])
    if chosen[common].role != "assistant" or rejected[common].role != "assistant":
        raise BadRow(
            "'chosen' and 'rejected' differ before the assistant's reply, so they have no one prompt"
        )
    if not all(any(message.is_taught for message in side[common:]) for side in (chosen, rejected)):
        raise BadRow("'chosen' and 'rejected' each need a reply that is not masked")
    if not (prompt or shared):
        raise BadRow("it has no prompt: no column holds one, and 'chosen' and 'rejected' begin differently")
    return Pair(_joined(list(prompt), shared), list(chosen[common:]), list(rejected[common:]))


def _joined(prompt: list[Message], shared: list[Message]) -> list[Message]:
    """The prompt's column and the sides' common beginning, of which either may repeat the other."""

    def said(messages: list[Message]) -> list[tuple[str, str]]:
        return [(each.role, each.text.strip()) for each in messages if each.role != "system"]

    own, common = said(prompt), said(shared)
    if not (own and shared) or shared[0].role == "assistant":
        return prompt + shared
    if common[: len(own)] == own or (len(own) == 1 and own[0] in common):
        return prompt[:1] + shared if prompt[0].role == "system" != shared[0].role else shared
    if own[-len(common) :] == common:
        return prompt
    if prompt[-1].role != "assistant":
        raise BadRow("'chosen' and 'rejected' begin with another prompt than the prompt's column holds")
    return prompt + shared


def split_texts(chosen: str, rejected: str, is_raw: bool) -> Pair:
    """For two whole texts. Without a chat template, the prompt is the words that both begin with."""
    if not is_raw:
        return split_pair([], _dialogue(chosen), _dialogue(rejected))
    common = os.path.commonprefix([chosen, rejected])  # noqa: RUF071  (of texts, not paths)
    end = max(common.rfind(" "), common.rfind("\n"))
    end = len(common[: end if end > 0 else None].rstrip())
    prompt = [Message.of("user", common[:end])] if end else []
    return split_pair(prompt, *([Message.of("assistant", text[end:])] for text in (chosen, rejected)))


def _dialogue(text: str) -> list[Message]:
    before, *parts = _SPEAKER.split(text)
    if before.strip() or not parts:
        raise BadRow(
            "it has no prompt for the chat template. To train on whole texts, set data.chat_template=none"
        )
    roles = ["user" if speaker == "Human" else "assistant" for speaker in parts[::2]]
    return [Message.of(role, said) for role, said in zip(roles, parts[1::2], strict=True)]
