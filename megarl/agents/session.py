"""Turns the API requests of one episode into its turns.

- A reply joins the episode when it is delivered, and only once. An undelivered reply is not trained.
- A request that repeats an undelivered one, or that its SDK marks as a retry, gets the same reply.
- A call of one of `agent.serve_models` is answered from a separate history, which is never trained.
- A request with a response schema or a `strict` tool is sampled under a grammar.
- A rejected request leaves the episode unchanged.
- An error of the run, as opposed to a bad request, is put into `failure` and ends the episode.
"""

import asyncio
import json
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from megarl.agents.apis.common import ApiError, ApiReply, ApiRequest, ContextTooLong, FinishReason
from megarl.agents.apis.fields import MAX_ITEMS, is_shallow
from megarl.agents.grammars.request import Constraint, constraint_of, with_support
from megarl.agents.history import History, HistoryPosition
from megarl.agents.screening import RequestFilter
from megarl.chat.message import Message, Text
from megarl.chat.reasoning import after_thinking
from megarl.chat.replies import read_reply
from megarl.chat.template import Chat
from megarl.columns import SAMPLING_SUPPORT, SUPPORT_LOGPROBS
from megarl.data.order import Prompt
from megarl.engines.protocol import Completion, Generator, Request
from megarl.engines.stopping import StopStrings
from megarl.errors import UserError
from megarl.rollout.record import read_completion
from megarl.rollout.runner import EpisodeSettings, check_completion, check_vocabulary, complete
from megarl.samples import Ending, Integers

_CHARACTERS_PER_TOKEN = 8  # an overestimate, which only sets how much of a long text is tokenised first
_INTERRUPT_SECONDS = 0.1
_MAX_REJECTED_RETRIES = 3


@dataclass(eq=False)
class _Call:
    """A request that was accepted, and the task that samples its reply."""

    api_request: ApiRequest
    conversation: Sequence[Message]  # without the instructions
    history: History
    position: HistoryPosition
    engine_request: Request
    reply_id: str
    constraint: Constraint | None
    task: asyncio.Task[Completion] = field(init=False)
    listeners: int = 0  # HTTP requests that are waiting for the reply
    reply: ApiReply | None = None  # once it is delivered


class Session:
    """The endpoint's state for one episode: its history, its requests in flight and its limits."""

    def __init__(
        self,
        engine: Generator,
        chat: Chat,
        settings: EpisodeSettings,
        prompt: Prompt,
        attempt: int,
        request_filter: RequestFilter | None = None,
    ) -> None:
        self._filter = request_filter or RequestFilter()
        self._engine, self._settings, self._prompt, self._attempt = engine, settings, prompt, attempt
        self._chat = chat.with_variables(prompt.example.template_variables)
        self.history, self._untrained = History(self._chat), History(self._chat)
        self.failure: asyncio.Future[BaseException] = asyncio.get_running_loop().create_future()
        self.limit_reached: Ending | None = None  # by the last request
        self.refusals: list[ApiError] = []  # except those for reaching a limit
        self.last_refusal: ApiError | None = None  # of the last request, if that was refused
        self.overruled: set[str] = set()  # parameters in which requests have differed from the run
        self._calls: dict[bytes, list[_Call]] = defaultdict(list)  # by the request's digest
        # Done when the agent keeps retrying a request for which it has no calls left.
        self.is_stuck: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._refused: Counter[bytes] = Counter()
        self._count = 0  # of accepted calls
        self._undelivered: list[_Call] = []
        self._latest: _Call | None = None
        self._conversations: dict[str, list[Message]] = {}  # by the id of their last reply
        self._is_closed = False
        self._listeners, self._waited, self._waiting_since = 0, 0.0, 0.0

    @property
    def episode_id(self) -> int:
        return self._settings.episode_id(self._prompt, self._attempt)

    def has_reply(self, reply_id: str) -> bool:
        return reply_id in self._conversations

    @property
    def seconds_waited(self) -> float:
        """The total time during which at least one request was waiting for its reply."""
        return self._waited + (time.monotonic() - self._waiting_since if self._listeners else 0)

    @property
    def has_unanswered_request(self) -> bool:
        """Whether the latest request has no reply, as when the agent's client has timed out."""
        return self._latest is not None and self._latest.reply is None and not self.last_refusal

    async def answer(self, request: ApiRequest, digest: bytes, is_retry: bool) -> ApiReply:
        """Samples the reply, which the caller must then send. Cancelled if the client disconnects."""
        call = self._latest = self._repeated(digest, is_retry) or self._begin(request, digest)
        self.limit_reached = self.last_refusal = None
        self._listen(call, +1)
        try:
            completion = await asyncio.shield(call.task)
        finally:
            self._listen(call, -1)
        if self._is_closed:
            raise ApiError("this episode has ended", status=401, code="invalid_api_key")
        return call.reply or self._deliver(call, completion)

    def note_refusal(self, refusal: ApiError) -> None:
        self.last_refusal = refusal
        if not (refusal.is_limit or self._is_closed) and len(self.refusals) < MAX_ITEMS:
            self.refusals.append(refusal.with_traceback(None))

    def count_tokens(self, request: ApiRequest) -> int:
        """The prompt's length in tokens. Far beyond the context limit, it is an estimate."""
        conversation = self._conversation(request)
        if estimate := self._estimate_if_over(self._settings.max_context, request, conversation):
            return estimate
        position = self._find(self.history, request, conversation)
        try:
            return len(self._tokens(position))
        finally:
            self._prune(self.history, position)

    async def close(self) -> None:
        """Interrupts the session's requests, and returns when none is left in the engine."""
        self._is_closed = True
        while running := [call for call in self._undelivered if not call.task.done()]:
            await asyncio.gather(*(self._engine.interrupt(call.engine_request) for call in running))
            await asyncio.wait([call.task for call in running], timeout=_INTERRUPT_SECONDS)
        while self._undelivered:
            call = self._undelivered.pop()
            self._prune(call.history, call.position)

    def _repeated(self, digest: bytes, is_retry: bool) -> _Call | None:
        calls = self._calls.get(digest, [])
        undelivered = [call for call in calls if not call.reply]
        if abandoned := [call for call in undelivered if not call.listeners]:
            return abandoned[0]
        return (undelivered or calls)[-1] if is_retry and calls else None

    def _begin(self, request: ApiRequest, digest: bytes) -> _Call:
        settings = self._settings
        if self._count >= settings.max_turns:
            self.limit_reached = Ending.TURN_LIMIT
            self._refused[digest] += 1
            if self._refused[digest] >= _MAX_REJECTED_RETRIES and not self.is_stuck.done():
                self.is_stuck.set_result(None)
            problem = f"this episode has used its {settings.max_turns} calls (agent.max_calls)"
            raise ApiError(problem, code="max_calls")
        self._filter.check_for_row(request)
        history = self.history if self._filter.is_trained(request.model) else self._untrained
        conversation = self._conversation(request)
        position = self._find_within_limit(history, request, conversation)
        ids = position.record.prompt(position.node)
        turn = settings.request(self._prompt, self._attempt, self._count, ids, position.record.images)
        reply_id, turn = f"{turn.seed:016x}", self._as_requested(turn, request)
        if request.stop:
            strings = [*(settings.stop.strings if settings.stop else ()), *request.stop]
            turn = replace(turn, stop=StopStrings(strings, self._chat))
        try:
            constraint = constraint_of(request, self._chat, settings.grammars, ids, position.node.message)
        except ApiError:
            self._prune(history, position)
            raise
        if constraint:
            turn = constraint.on(turn)
        if constraint and settings.is_trained:
            turn = replace(turn, sampling=with_support(turn.sampling))
        call = _Call(request, conversation, history, position, turn, reply_id, constraint)
        call.task = asyncio.create_task(self._generate(turn))
        call.task.add_done_callback(self._note_failure)
        self._count += 1
        self._calls[digest].append(call)
        self._undelivered.append(call)
        return call

    def _as_requested(self, turn: Request, request: ApiRequest) -> Request:
        """In training, a request can only lower the token limit."""
        sampling = vars(turn.sampling)
        self.overruled |= {name for name, value in request.overruled.items() if value != sampling.get(name)}
        return replace(turn, max_new_tokens=min(turn.max_new_tokens, self._token_limit(request)))

    def _conversation(self, request: ApiRequest) -> list[Message]:
        if request.previous and request.previous not in self._conversations:
            problem = "previous_response_id names no response of this episode"
            raise ApiError(problem, "previous_response_id", code="previous_response_not_found")
        conversation = [*self._conversations.get(request.previous or "", ()), *request.messages]
        if not conversation:
            raise ApiError("the request has no messages", "messages")
        if len(conversation) > MAX_ITEMS:
            raise ApiError(f"the conversation has more than {MAX_ITEMS:,} messages", "messages")
        if request.continues and (conversation[-1].role != "assistant" or conversation[-1].calls):
            raise ApiError("only the assistant's words can be continued, without a tool call", "messages")
        if any(message.images for message in conversation if message.role == "assistant"):
            raise ApiError("an assistant's message cannot hold an image", "messages")
        if request.continues and request.tool_use.is_required:
            raise ApiError("tool_choice cannot require a call while a message is continued", "tool_choice")
        return conversation

    def _find_within_limit(
        self, history: History, request: ApiRequest, conversation: Sequence[Message]
    ) -> HistoryPosition:
        settings = self._settings
        limit = settings.max_context - 1 if self._count else settings.max_prompt_tokens
        tokens = self._estimate_if_over(limit, request, conversation)
        if not tokens:
            position = self._find(history, request, conversation)
            try:
                tokens = len(self._tokens(position))
            finally:
                if not 0 < tokens <= limit:
                    self._prune(history, position)
            if tokens <= limit:
                return position
        self.limit_reached = Ending.CONTEXT_LIMIT
        raise ContextTooLong(tokens, limit)

    def _estimate_if_over(self, limit: int, request: ApiRequest, conversation: Sequence[Message]) -> int:
        """Estimates the tokens if a prefix already exceeds `limit`, else 0. Tokenising megabytes is slow."""
        # Reasoning is not counted, since the template may strip it.
        texts = [
            message.text.rpartition(self._chat.tags.close)[2]
            for message in (*request.instructions, *conversation)
        ]
        texts += map(json.dumps, request.tool_use.tools)
        characters, prefix_length = sum(map(len, texts)), _CHARACTERS_PER_TOKEN * limit
        if characters <= 2 * prefix_length:
            return 0
        tokens = len(self._chat.encode("\n".join(texts)[:prefix_length], opening=True))
        return tokens * characters // prefix_length if tokens > limit else 0

    def _find(self, history: History, request: ApiRequest, messages: Sequence[Message]) -> HistoryPosition:
        messages = [*request.instructions, *messages]
        if request.continues:
            messages[-1] = Message("assistant", (Text(messages[-1].text),), is_prefix=True)
        return history.find(messages, request.tool_use, request.variables)

    def _tokens(self, position: HistoryPosition) -> Integers:
        try:
            ids = position.record.prompt(position.node)
            if not len(ids):
                raise ApiError("the messages are empty", "messages")
            check_vocabulary(ids, self._settings.vocab, self._chat)
        except UserError as error:
            raise ApiError(str(error), "messages") from error
        return ids

    def _token_limit(self, request: ApiRequest) -> int:
        return min(self._settings.max_new_tokens, request.max_tokens or self._settings.max_new_tokens)

    async def _generate(self, turn: Request) -> Completion:
        completion = await complete(self._engine, turn, should_resume=lambda: not self._is_closed)
        if not self._is_closed:
            check_completion(turn.prompt, completion)
        if not self._settings.is_trained or self._settings.sampling.returns_support:
            return completion
        # All turns of a run need the same columns, whichever of them had a grammar.
        columns = {SAMPLING_SUPPORT: SAMPLING_SUPPORT.zeros(len(completion.token_ids)), **completion.columns}
        columns.pop(SUPPORT_LOGPROBS, None)
        return replace(completion, columns=columns)

    def _deliver(self, call: _Call, completion: Completion) -> ApiReply:
        request, reply_id = call.api_request, call.reply_id
        is_whole = _is_whole(call, completion)
        parsed = self._read(call, completion, is_whole)
        calls = [replace(tool, id=f"call_{reply_id}_{number}") for number, tool in enumerate(parsed.calls)]
        calls = calls if request.tool_use.is_parallel else calls[:1]
        continued = call.conversation[-1].text if request.continues else ""
        message = Message.of("assistant", continued + parsed.text, parsed.reasoning, calls)
        call.history.add_reply(call.position, completion, message)
        self._conversations[reply_id] = [*call.conversation, message]
        self._undelivered.remove(call)
        sampled = len(completion.token_ids)
        reasoning_tokens = len(self._chat.encode(parsed.reasoning, opening=False)) if parsed.reasoning else 0
        call.reply = ApiReply(
            id=reply_id,
            text=parsed.text,
            reasoning=parsed.reasoning,
            calls=calls,
            finish=FinishReason.TOOL_CALLS if calls else self._finish(request, completion, is_whole),
            stop_string=completion.stop_string,
            prompt_tokens=len(call.engine_request.prompt),
            sampled_tokens=sampled,
            reasoning_tokens=min(reasoning_tokens, sampled),
        )
        # Keeping every call's messages would take memory that is quadratic in the number of calls.
        call.conversation, call.api_request = (), replace(request, messages=())
        return call.reply

    def _read(self, call: _Call, completion: Completion, is_whole: bool) -> Message:
        use, last, stop = call.api_request.tool_use, call.position.node.message, completion.stop_string
        text = read_completion(self._chat, completion).text
        text = text if stop else self._chat.without_ending(text)
        text = after_thinking(last.call_opening) + text
        is_thinking = self._chat.opens_thinking(call.engine_request.prompt, last if last.is_prefix else None)
        shape = call.constraint.shape if call.constraint else None
        if is_whole and call.constraint and (answer := call.constraint.read_answer(text)):
            return answer
        may_call = use.is_allowed and is_whole and (not shape or shape.may_call(text, is_thinking))
        # A stop string may be a call's closing tag, so it is stripped only if no call is found.
        tools = [*use.tools, *use.deferred] if may_call else []
        parsed = read_reply(text, is_thinking, tools)
        is_forbidden = use.allowed is not None and any(tool.name not in use.allowed for tool in parsed.calls)
        # The agent could not send back a call that is nested too deeply.
        if is_forbidden or not all(is_shallow(tool.arguments) for tool in parsed.calls):
            parsed = read_reply(text, is_thinking, ())
        if stop and not parsed.calls:
            parsed = read_reply(text.removesuffix(stop), is_thinking, ())
        return parsed

    def _finish(self, request: ApiRequest, completion: Completion, is_whole: bool) -> FinishReason:
        if is_whole:
            return FinishReason.STOP_STRING if completion.stop_string else FinishReason.STOP_TOKEN
        is_at_limit = completion.finished or len(completion.token_ids) >= self._token_limit(request)
        return FinishReason.TOKEN_LIMIT if is_at_limit else FinishReason.CONTEXT_LIMIT

    def _listen(self, call: _Call, change: int) -> None:
        self._waited, self._waiting_since = self.seconds_waited, time.monotonic()
        self._listeners += change
        call.listeners += change

    def _prune(self, history: History, position: HistoryPosition) -> None:
        history.prune(position, [call.position for call in self._undelivered])

    def _note_failure(self, task: asyncio.Task[Completion]) -> None:
        if not task.cancelled() and (error := task.exception()):
            self.fail(error)

    def fail(self, error: BaseException) -> None:
        if not self.failure.done():
            self.failure.set_result(error)


def _is_whole(call: _Call, completion: Completion) -> bool:
    """A stop string, or llguidance's limit on its own work, can end a reply in the middle of its grammar."""
    if not (call.constraint and completion.finished):
        return completion.finished
    spoken = completion.token_ids if completion.stop_string else completion.token_ids[:-1]
    return call.constraint.grammar.is_complete(spoken)
