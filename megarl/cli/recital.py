"""What stands in for the engine in `megarl check`."""

from contextlib import AbstractContextManager, nullcontext

from megarl.data.chat import Chat
from megarl.data.rows import Example
from megarl.engines.protocol import Completion, Request


class Recital:
    """An engine that gives one reply to everything."""

    leaders, lockstep, cache_tokens = range(1), False, None

    def __init__(self, text: str, example: Example, chat: Chat, stop_id: int) -> None:
        self._text, self._chat, self._stop_id = text, chat, stop_id
        self._last_message = example.messages[-1] if example.messages else None

    def episode(self, episode_id: int) -> AbstractContextManager[None]:
        return nullcontext()

    async def generate(self, request: Request) -> Completion:
        closing = "</think>" if self._chat.opens_thinking(request.prompt, self._last_message) else ""
        ids = [*self._chat.encode(closing + self._text, opening=False), self._stop_id]
        return Completion(ids, [0.0] * len(ids), finished=True)

    async def interrupt(self, request: Request) -> None:
        """No request lasts."""

    def rest(self) -> None:
        """Nothing is cached."""
