"""Answers any client's requests with an episode's prompts and parsing, and trains on nothing."""

import asyncio
import logging
import secrets
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import replace
from itertools import count, takewhile

from megarl.agents.apis.common import ApiError, ApiReply, ApiRequest
from megarl.agents.screening import RequestFilter
from megarl.agents.session import Session
from megarl.chat.message import Json, Message, Text
from megarl.chat.template import Chat
from megarl.config.data import DataConfig
from megarl.data.order import Prompt
from megarl.data.rows import Example
from megarl.engines.protocol import Generator, Request, Sampling
from megarl.errors import RunError
from megarl.rollout.runner import EpisodeSettings

logger = logging.getLogger(__name__)

_REMEMBERED_CALLS = 1024  # beyond them, the conversations that were idle longest are forgotten
_CALLS_TOGETHER = 64  # beyond them, a new conversation with the same opening is kept apart
_LIMITS = {"temperature": (0, 100), "top_p": (1e-6, 1), "top_k": (-1, 2**31 - 1), "seed": (-(2**63), 2**63)}


class _Conversations(Session):
    """The conversations that begin alike. As in an episode, their replies keep their sampled ids."""

    calls = 0

    def _as_requested(self, turn: Request, request: ApiRequest) -> Request:
        asked = vars(turn.sampling) | {"seed": turn.seed} | request.overruled
        top_k = int(asked["top_k"]) if (asked["top_k"] or 0) > 0 else None
        sampling = Sampling(float(asked["temperature"]), float(asked["top_p"]), top_k)
        room = self._settings.max_context - len(turn.prompt)
        tokens = min(self._token_limit(request), room)
        return replace(turn, sampling=sampling, seed=int(asked["seed"]) % 2**62, max_new_tokens=tokens)

    def _token_limit(self, request: ApiRequest) -> int:
        return request.max_tokens or self._settings.max_new_tokens


class ServedModel:
    """The policy behind `megarl serve`. It adds the run's prompt template, system prompt and tools."""

    def __init__(
        self,
        engine: Generator,
        chat: Chat,
        settings: EpisodeSettings,
        data: DataConfig,
        tools: Sequence[Json],
    ) -> None:
        self._engine, self._chat, self._settings = engine, chat, settings
        self._data, self._tools, self._numbers = data, tools, count()
        self._recent: OrderedDict[str, _Conversations] = OrderedDict()  # by their opening
        self.failure: asyncio.Future[BaseException] = asyncio.get_running_loop().create_future()

    async def answer(self, request: ApiRequest, digest: bytes, is_retry: bool) -> ApiReply:
        request = self._completed(request)
        opening, session = self._session_for(request)
        session.calls += 1
        self._recent[opening] = session
        self._recent.move_to_end(opening)
        while len(self._recent) > 1 and sum(each.calls for each in self._recent.values()) > _REMEMBERED_CALLS:
            self._recent.popitem(last=False)
        with self._engine.episode(session.episode_id):
            return await session.answer(request, digest, is_retry)

    def count_tokens(self, request: ApiRequest) -> int:
        return self._session_for(request := self._completed(request))[1].count_tokens(request)

    def note_refusal(self, refusal: ApiError) -> None:
        """The client gets the reason."""

    def fail(self, error: BaseException) -> None:
        """Ends the server if the engine is lost. Any other fault costs only its request."""
        if not isinstance(error, RunError):
            logger.warning(f"a request failed: {error!r}")
        elif not self.failure.done():
            self.failure.set_result(error)

    def _session_for(self, request: ApiRequest) -> tuple[str, _Conversations]:
        if request.previous:
            for opening, session in self._recent.items():
                if session.has_reply(request.previous):
                    return opening, session
        before_reply = _before_reply(request.messages)
        opening = repr([*request.instructions, *before_reply])
        if known := self._recent.get(opening):
            is_new = len(request.messages) == len(before_reply)
            if not (is_new and known.calls >= _CALLS_TOGETHER):
                return opening, known
            self._recent[f"{known.episode_id}"] = self._recent.pop(opening)  # for `previous_response_id`
        prompt, any_name = (
            Prompt(next(self._numbers), Example({}, [], ""), secrets.randbits(62)),
            RequestFilter(["*"]),
        )
        session = _Conversations(self._engine, self._chat, self._settings, prompt, 0, any_name)
        session.failure.add_done_callback(lambda failure: self.fail(failure.result()))
        return opening, session

    def _completed(self, request: ApiRequest) -> ApiRequest:
        for name in _LIMITS.keys() & request.overruled.keys():
            value, (least, most) = request.overruled[name], _LIMITS[name]
            if type(value) not in (int, float) or not least <= value <= most:
                raise ApiError(f"{name} must be a number from {least:g} to {most:g}", name)
        if not request.previous and (asked := len(_before_reply(request.messages))):
            messages, data = list(request.messages), self._data
            if data.prompt_template:
                messages[asked - 1] = _in_template(messages[asked - 1], data.prompt_template)
            if data.system_prompt and (*request.instructions, *messages)[0].role != "system":
                messages.insert(0, Message.of("system", data.system_prompt))
            request = replace(request, messages=messages)
        return replace(
            request, tool_use=replace(request.tool_use, tools=request.tool_use.tools or self._tools)
        )


def _before_reply(messages: Sequence[Message]) -> list[Message]:
    return list(takewhile(lambda message: message.role != "assistant", messages))


def _in_template(message: Message, template: str) -> Message:
    before, _, after = template.partition("{prompt}")
    if all(isinstance(part, Text) for part in message.parts):
        return message.with_text(template.replace("{prompt}", message.text))
    return replace(message, parts=(Text(before), *message.parts, Text(after)))
