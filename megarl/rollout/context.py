"""An episode's conversation, as messages and as the tokens that the model is given."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import Any

import numpy as np

from megarl.data.chat import Chat
from megarl.envs.task import Feedback
from megarl.samples import Integers, Message, Reply

_MARK = "\U0010fffd"  # a private-use character


class Context:
    """Whatever the model sampled comes back to it as the same ids, also after history is rewritten."""

    def __init__(self, chat: Chat, messages: Sequence[Message], tools: Sequence[Any]) -> None:
        self._chat, self._tools = chat, tools
        self._messages = list(messages)
        self._replies: list[Reply] = []
        self._text = chat.render(self._messages, tools)
        self.ids: Integers = np.array(chat.encode(self._text, opening=True), dtype=np.int32)

    def extend(self, reply: Reply, feedback: Feedback) -> None:
        self._replies.append(reply)
        spoken = [*self._messages, {"role": "assistant", "content": reply.text}]
        self._messages = [*(spoken if feedback.context is None else feedback.context), *feedback.observation]
        known, self._text = (
            self._text + self._chat.spell(reply.token_ids),
            self._chat.render(self._messages, self._tools),
        )
        if self._text.startswith(known):
            added = [*reply.token_ids, *self._chat.encode(self._text[len(known) :], opening=False)]
            self.ids = np.append(self.ids, np.array(added, dtype=np.int32))
        else:
            self.ids = np.array(self._rebuild(), dtype=np.int32)

    def _rebuild(self) -> list[int]:
        """Tokenises the text anew, around what is left of the replies."""
        ids: list[int] = []
        done = 0
        for end, reply, length in self._reply_ends():
            kept, size = self._surviving_ids(reply, self._text[max(done, end - length - 1) : end])
            ids += [*self._chat.encode(self._text[done : end - size], opening=not ids), *kept]
            done = end
        return ids + self._chat.encode(self._text[done:], opening=not ids)

    def _reply_ends(self) -> list[tuple[int, Reply, int]]:
        """Where each reply ends in the text, and its greatest length there.

        Searching for a short reply would find it inside the template, so a mark is rendered instead.
        """
        marked: list[Message] = []
        found: list[tuple[Reply, int]] = []
        unclaimed = list(self._replies)
        for message in reversed(self._messages):  # replies with equal text may differ in their ids
            said = message["content"].rstrip() if message["role"] == "assistant" else ""
            if fitting := [n for n, r in enumerate(unclaimed) if said and r.text.rstrip().endswith(said)]:
                found.insert(0, (unclaimed.pop(fitting[-1]), len(said)))
                message = message | {"content": said + _MARK + message["content"][len(said) :]}
            marked.insert(0, message)
        *parts, rest = self._chat.render(marked, self._tools).split(_MARK)
        if len(parts) != len(found) or "".join(parts) + rest != self._text:
            return []  # the template drops or alters the ends of replies
        return [(int(end), *each) for end, each in zip(np.cumsum(list(map(len, parts))), found, strict=True)]

    def _surviving_ids(self, reply: Reply, text: str) -> tuple[Sequence[int], int]:
        """The longest ending of the reply's ids that spells the end of `text`, and its length as text."""
        ids, decode = list(reply.token_ids[: -1 if reply.finished else None]), self._chat.spell
        while ids and decode(ids[-1:]).isspace():
            ids.pop()

        def fits(start: int) -> bool:
            return text.endswith(decode(ids[start:]))

        kept = ids if fits(0) else ids[bisect_left(range(len(ids)), True, key=fits) :]
        return kept, len(decode(kept))
