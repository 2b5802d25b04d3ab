"""An engine that needs no model, for the dry run of `megarl check`."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from megarl.chat.template import Chat
from megarl.engines.protocol import Completion, Request


@dataclass(frozen=True)
class CannedEngine:
    """A `Generator` that answers each request with the text from `reply_to`."""

    chat: Chat
    stop_id: int
    reply_to: Callable[[Request], str]
    leaders, lockstep, cache_tokens = range(1), False, None

    def episode(self, episode_id: int) -> AbstractContextManager[None]:
        return nullcontext()

    async def generate(self, request: Request) -> Completion:
        ids = [*self.chat.encode(self.reply_to(request), opening=False), self.stop_id]
        return Completion(ids, [0.0] * len(ids), finished=True)

    async def interrupt(self, request: Request) -> None:
        """No request lasts long enough to be interrupted."""

    def rest(self) -> None:
        """Nothing is cached."""
