"""An episode's conversation, as messages and as the tokens that the model is given."""

from collections.abc import Sequence

import numpy as np

from megarl.data.chat import Chat
from megarl.samples import Integers, Message, Reply


class Context:
    def __init__(self, chat: Chat, messages: Sequence[Message]) -> None:
        self._chat = chat
        self._messages = list(messages)
        self._text = chat.render(self._messages)
        self.ids: Integers = np.array(chat.encode(self._text, opening=True), dtype=np.int32)

    def extend(self, reply: Reply, observation: Sequence[Message]) -> None:
        """Where the template only appends, the sampled ids are kept and just the new text is tokenised."""
        self._messages += [{"role": "assistant", "content": reply.text}, *observation]
        known, self._text = self._text + self._chat.decode(reply.token_ids), self._chat.render(self._messages)
        if self._text.startswith(known):
            ids = [*self.ids, *reply.token_ids, *self._chat.encode(self._text[len(known) :], opening=False)]
        else:
            ids = self._chat.encode(self._text, opening=True)
        self.ids = np.array(ids, dtype=np.int32)
