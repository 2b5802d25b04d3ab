"""Tokenises a conversation whose history was rewritten, keeping the sampled ids of the replies in it."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from megarl.chat.message import Message
from megarl.chat.template import Chat
from megarl.samples import Reply

_MARK = "\U0010fffd"  # a private-use character


@dataclass(frozen=True)
class ReplyEnd:
    """The offset in a rendered conversation at which a reply's text ends."""

    characters: int
    tokens: int


@dataclass(frozen=True)
class _Occurrence:
    message: int
    reply: Reply
    max_length: int  # the most characters of the reply that the rendered text can contain


def tokenise(
    chat: Chat, tools: Sequence[Any], messages: Sequence[Message], text: str, replies: Sequence[Reply]
) -> tuple[list[int], dict[int, ReplyEnd]]:
    """Returns the conversation's token ids, and where its sampled replies end, by the message's index.

    `text` is the rendering of `messages`, and `replies` are all the replies sampled in the episode.
    """
    ids: list[int] = []
    reply_ends, position = {}, 0
    for occurrence, end in _locate(chat, tools, messages, text, _find_replies(messages, replies)):
        start = max(position, end - occurrence.max_length - 1)
        sampled, characters = _surviving_ids(chat, occurrence.reply, text[start:end])
        ids += chat.encode(text[position : end - characters], opening=not ids)
        ids += sampled
        reply_ends[occurrence.message], position = ReplyEnd(end, len(ids)), end
    return ids + chat.encode(text[position:], opening=not ids), reply_ends


def _find_replies(messages: Sequence[Message], replies: Sequence[Reply]) -> list[_Occurrence]:
    """Finds the assistant messages whose text is a suffix of a sampled reply.

    They are matched from the last backwards, since replies with equal text may differ in their ids.
    """
    occurrences, unmatched = [], list(reversed(replies))
    for number, message in reversed(list(enumerate(messages))):
        text = message.text.rstrip() if message.role == "assistant" and not message.images else ""
        if not text:
            continue
        matches = (index for index, reply in enumerate(unmatched) if reply.text.rstrip().endswith(text))
        if (index := next(matches, None)) is not None:
            occurrences.append(_Occurrence(number, unmatched.pop(index), len(text)))
    return occurrences[::-1]


def _locate(
    chat: Chat, tools: Sequence[Any], messages: Sequence[Message], text: str, replies: Sequence[_Occurrence]
) -> list[tuple[_Occurrence, int]]:
    """Finds where each reply ends in `text` by rendering marks. A search could match the template's text."""
    if not replies:
        return []
    marked = list(messages)
    for reply in replies:
        content = messages[reply.message].text
        with_mark = content[: reply.max_length] + _MARK + content[reply.max_length :]
        marked[reply.message] = messages[reply.message].with_text(with_mark)
    *parts, rest = chat.render(marked, tools).split(_MARK)
    if len(parts) != len(replies) or "".join(parts) + rest != text:
        return []  # the template drops or alters the ends of replies
    return list(zip(replies, accumulate(map(len, parts)), strict=True))


def _surviving_ids(chat: Chat, reply: Reply, text: str) -> tuple[list[int], int]:
    """The longest suffix of the reply's ids that decodes to the end of `text`, and its character count."""
    ids, overrun = list(reply.spoken_ids), reply.overrun

    def spelled(start: int) -> str:
        return chat.spell(ids[start:]).removesuffix(overrun)

    def fits(start: int) -> bool:
        return text.endswith(spelled(start))

    while ids and spelled(-1).isspace():
        ids, overrun = ids[:-1], ""
    first = 0 if fits(0) else bisect_left(range(len(ids)), True, key=fits)
    return ids[first:], len(spelled(first))
