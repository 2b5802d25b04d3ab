"""Reads a row of preferences, in TRL's shapes: the prompt explicit or implied, as text or as messages."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from megarl.chat.message import Message
from megarl.data.limits import BadRow

SIDES = ("chosen", "rejected")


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
    asked = next((message.text.strip() for message in prompt if message.role == "user"), None)
    if any(message.role == "user" and message.text.strip() == asked for message in shared):
        has_own_system = prompt[0].role == "system" and shared[0].role != "system"
        prompt = prompt[:1] if has_own_system else []
    if not (prompt or shared):
        raise BadRow("it has no prompt: no column holds one, and 'chosen' and 'rejected' begin differently")
    return Pair([*prompt, *shared], list(chosen[common:]), list(rejected[common:]))


def split_texts(chosen: str, rejected: str) -> Pair:
    """For two whole texts. The prompt is their common beginning, up to the last word that they share."""
    common = os.path.commonprefix([chosen, rejected])  # noqa: RUF071  (of texts, not paths)
    end = max(common.rfind(" "), common.rfind("\n"))
    end = len(common[: end if end > 0 else None].rstrip())
    prompt = [Message.of("user", common[:end])] if end else []
    return split_pair(prompt, *([Message.of("assistant", text[end:])] for text in (chosen, rejected)))
