"""Tokenises a conversation whose history was rewritten, keeping the sampled ids of the replies in it."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from megarl.chat.message import Message
from megarl.chat.template import Chat
from megarl.samples import Reply

_MARK = "\U0010fffd"  # a private-use character


@dataclass(frozen=True)
class ReplyEnd:
    """How much of a conversation lies before the end of a reply's own text."""

    characters: int
    tokens: int


@dataclass(frozen=True)
class Tokenised:
    ids: list[int]
    reply_ends: Mapping[int, ReplyEnd]  # by the number of the message


@dataclass(frozen=True)
class _Occurrence:
    message: int
    reply: Reply
    longest: int  # the most characters of it that the text can have


def tokenise(
    chat: Chat, tools: Sequence[Any], messages: Sequence[Message], text: str, replies: Sequence[Reply]
) -> Tokenised:
    """`text` is what `messages` render to, and `replies` are all that the model has said in the episode."""
    ids: list[int] = []
    reply_ends, done = {}, 0
    for occurrence, end in _locate(chat, tools, messages, text, _find_replies(messages, replies)):
        start = max(done, end - occurrence.longest - 1)
        kept, characters = _surviving_ids(chat, occurrence.reply, text[start:end])
        ids += chat.encode(text[done : end - characters], opening=not ids)
        ids += kept
        reply_ends[occurrence.message], done = ReplyEnd(end, len(ids)), end
    return Tokenised(ids + chat.encode(text[done:], opening=not ids), reply_ends)


def _find_replies(messages: Sequence[Message], replies: Sequence[Reply]) -> list[_Occurrence]:
    """The assistant messages that are the end of a reply.

    They are matched from the last backwards, since replies with equal text may differ in their ids.
    """
    found, unmatched = [], list(reversed(replies))
    for number, message in reversed(list(enumerate(messages))):
        said = message.text.rstrip() if message.role == "assistant" else ""
        if not said:
            continue
        fitting = (place for place, reply in enumerate(unmatched) if reply.text.rstrip().endswith(said))
        if (place := next(fitting, None)) is not None:
            found.append(_Occurrence(number, unmatched.pop(place), len(said)))
    return found[::-1]


def _locate(
    chat: Chat, tools: Sequence[Any], messages: Sequence[Message], text: str, found: Sequence[_Occurrence]
) -> list[tuple[_Occurrence, int]]:
    """Where each ends in the text. Marks are rendered, as a search may find a reply in the template."""
    if not found:
        return []
    marked = list(messages)
    for each in found:
        content = messages[each.message].text
        with_mark = content[: each.longest] + _MARK + content[each.longest :]
        marked[each.message] = messages[each.message].with_text(with_mark)
    *parts, rest = chat.render(marked, tools).split(_MARK)
    if len(parts) != len(found) or "".join(parts) + rest != text:
        return []  # the template drops or alters the ends of replies
    return list(zip(found, accumulate(map(len, parts)), strict=True))


def _surviving_ids(chat: Chat, reply: Reply, text: str) -> tuple[list[int], int]:
    """The longest ending of the reply's ids that spells the end of `text`, and how many characters of it."""
    ids, overrun = list(reply.spoken_ids), reply.overrun

    def spelled(start: int) -> str:
        return chat.spell(ids[start:]).removesuffix(overrun)

    def fits(start: int) -> bool:
        return text.endswith(spelled(start))

    while ids and spelled(-1).isspace():
        ids, overrun = ids[:-1], ""
    first = 0 if fits(0) else bisect_left(range(len(ids)), True, key=fits)
    return ids[first:], len(spelled(first))
