"""One episode's side of the endpoint: it turns requests into turns.

- A reply joins the episode when it is delivered, and only once. One that nobody received is not trained.
- A request that repeats an undelivered one, or that its SDK marks as a retry, gets that one's reply.
- A call under one of `agent.serve_models` is answered from a history of its own, which is never trained.
- A refusal leaves the episode as it was.
- A failure of the run, not of the request, is put into `failure`, and ends the episode.
"""

import asyncio
import json
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from megarl.agents.apis.common import Answer, Ask, ContextFull, Finish, Refusal
from megarl.agents.apis.fields import MOST_ITEMS, is_shallow
from megarl.agents.history import History, HistoryPosition
from megarl.agents.screening import Screen
from megarl.chat.message import Message, Text
from megarl.chat.reasoning import CLOSE, after_thinking
from megarl.chat.replies import read_reply
from megarl.chat.template import Chat
from megarl.data.order import Prompt, derive_seed
from megarl.engines.protocol import Completion, Generator, Request
from megarl.engines.stopping import StopStrings
from megarl.errors import UserError
from megarl.rollout.record import read_completion
from megarl.rollout.runner import EpisodeSettings, check_completion, check_vocabulary, complete
from megarl.samples import Ending, Integers

_CHARACTERS_PER_TOKEN = 8  # more than is usual. It only decides how much of a long text is tried first.
_REPEAT_SECONDS = 0.1
_FUTILE_TRIES = 3


@dataclass(eq=False)
class _Call:
    ask: Ask
    conversation: Sequence[Message]  # without the instructions
    history: History
    place: HistoryPosition
    request: Request
    task: asyncio.Task[Completion] = field(init=False)
    listeners: int = 0
    answer: Answer | None = None  # once it is delivered


class Session:
    def __init__(
        self,
        engine: Generator,
        chat: Chat,
        settings: EpisodeSettings,
        prompt: Prompt,
        attempt: int,
        screen: Screen | None = None,
    ) -> None:
        self._screen = screen or Screen()
        self._engine, self._settings, self._prompt, self._attempt = engine, settings, prompt, attempt
        self._chat = chat.with_variables(prompt.example.template_variables)
        self.episode_id = prompt.position * settings.group_size + attempt
        self.history, self._untrained = History(self._chat), History(self._chat)
        self.failure: asyncio.Future[BaseException] = asyncio.get_running_loop().create_future()
        self.limit_reached: Ending | None = None  # by the last request
        self.refusals: list[Refusal] = []  # but for those at a limit
        self.last_refusal: Refusal | None = None  # of the last request, if that was refused
        self.overruled: set[str] = set()  # parameters in which requests have differed from the run
        self._calls: dict[bytes, list[_Call]] = defaultdict(list)  # by the request's digest
        # Done when the agent keeps retrying a request for which it has no calls left.
        self.is_futile: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._refused: Counter[bytes] = Counter()
        self._count = 0
        self._undelivered: list[_Call] = []
        self._latest: _Call | None = None
        self._conversations: dict[str, list[Message]] = {}  # by the id of their last answer
        self._is_closed = False
        self._listeners, self._waited, self._waiting_since = 0, 0.0, 0.0

    @property
    def seconds_waited(self) -> float:
        """For which some request has been waiting for its reply."""
        return self._waited + (time.monotonic() - self._waiting_since if self._listeners else 0)

    @property
    def owes_a_reply(self) -> bool:
        """The latest request has not been answered, as when the agent's client has timed out."""
        return self._latest is not None and self._latest.answer is None and not self.last_refusal

    async def answer(self, ask: Ask, digest: bytes, is_retry: bool) -> Answer:
        """It is cancelled if the client goes away. Otherwise the caller must send the answer."""
        call = self._latest = self._repeated(digest, is_retry) or self._begin(ask, digest)
        self.limit_reached = self.last_refusal = None
        self._listen(call, +1)
        try:
            completion = await asyncio.shield(call.task)
        finally:
            self._listen(call, -1)
        if self._is_closed:
            raise Refusal("this episode has ended", status=401, code="invalid_api_key")
        return call.answer or self._deliver(call, completion)

    def note_refusal(self, refusal: Refusal) -> None:
        self.last_refusal = refusal
        if not (refusal.is_at_a_limit or self._is_closed) and len(self.refusals) < MOST_ITEMS:
            self.refusals.append(refusal.with_traceback(None))

    def count_tokens(self, ask: Ask) -> int:
        """Far beyond the context, it is an estimate."""
        conversation = self._conversation(ask)
        if estimate := self._surely_more_than(self._settings.max_context, ask, conversation):
            return estimate
        place = self._find(self.history, ask, conversation)
        try:
            return len(self._tokens(place))
        finally:
            self._prune(self.history, place)

    async def close(self) -> None:
        """Returns when none of its requests is in the engine."""
        self._is_closed = True
        while running := [call for call in self._undelivered if not call.task.done()]:
            await asyncio.gather(*(self._engine.interrupt(call.request) for call in running))
            await asyncio.wait([call.task for call in running], timeout=_REPEAT_SECONDS)
        while self._undelivered:
            call = self._undelivered.pop()
            self._prune(call.history, call.place)

    def _repeated(self, digest: bytes, is_retry: bool) -> _Call | None:
        calls = self._calls.get(digest, [])
        undelivered = [call for call in calls if not call.answer]
        if abandoned := [call for call in undelivered if not call.listeners]:
            return abandoned[0]
        return (undelivered or calls)[-1] if is_retry and calls else None

    def _begin(self, ask: Ask, digest: bytes) -> _Call:
        settings = self._settings
        if self._count >= settings.max_turns:
            self.limit_reached = Ending.TURN_LIMIT
            self._refused[digest] += 1
            if self._refused[digest] >= _FUTILE_TRIES and not self.is_futile.done():
                self.is_futile.set_result(None)
            raise Refusal(
                f"this episode has used its {settings.max_turns} calls (agent.max_calls)", code="max_calls"
            )
        self._screen.check_for_row(ask)
        history = self.history if self._screen.is_trained(ask.model) else self._untrained
        sampling = vars(settings.sampling)
        self.overruled.update(name for name, value in ask.overruled.items() if value != sampling.get(name))
        conversation = self._conversation(ask)
        place = self._fitting_place(history, ask, conversation)
        ids, strings = (
            place.record.prompt(place.node),
            [*(settings.stop.strings if settings.stop else ()), *ask.stop],
        )
        request = Request(
            order=(self.episode_id, self._count),
            prompt=ids,
            max_new_tokens=min(self._token_limit(ask), settings.max_context - len(ids)),
            sampling=settings.sampling,
            seed=derive_seed(self._prompt.seed, self._attempt, self._count),
            shared_prompt=self._count == 0 and settings.group_size > 1,
            stop=StopStrings(strings, self._chat) if ask.stop else settings.stop,
        )
        call = _Call(ask, conversation, history, place, request)
        call.task = asyncio.create_task(self._generate(request))
        call.task.add_done_callback(self._note_failure)
        self._count += 1
        self._calls[digest].append(call)
        self._undelivered.append(call)
        return call

    def _conversation(self, ask: Ask) -> list[Message]:
        if ask.previous and ask.previous not in self._conversations:
            problem = "previous_response_id names no response of this episode"
            raise Refusal(problem, "previous_response_id", code="previous_response_not_found")
        conversation = [*self._conversations.get(ask.previous or "", ()), *ask.messages]
        if not conversation:
            raise Refusal("the request has no messages", "messages")
        if len(conversation) > MOST_ITEMS:
            raise Refusal(f"the conversation has more than {MOST_ITEMS:,} messages", "messages")
        if ask.continues and (conversation[-1].role != "assistant" or conversation[-1].calls):
            raise Refusal("only the assistant's words can be continued, without a tool call", "messages")
        if ask.continues and ask.tool_use.is_required:
            raise Refusal("tool_choice cannot require a call while a message is continued", "tool_choice")
        return conversation

    def _fitting_place(self, history: History, ask: Ask, conversation: Sequence[Message]) -> HistoryPosition:
        settings = self._settings
        limit = settings.max_context - 1 if self._count else settings.max_prompt_tokens
        tokens = self._surely_more_than(limit, ask, conversation)
        if not tokens:
            place = self._find(history, ask, conversation)
            try:
                tokens = len(self._tokens(place))
            finally:
                if not 0 < tokens <= limit:
                    self._prune(history, place)
            if tokens <= limit:
                return place
        self.limit_reached = Ending.CONTEXT_LIMIT
        raise ContextFull(tokens, limit)

    def _surely_more_than(self, limit: int, ask: Ask, conversation: Sequence[Message]) -> int:
        """Roughly the tokens, if a part of the text has too many; else 0. Megabytes would take long."""
        # The assistant's words count only after any reasoning, which the template may strip.
        texts = [each.text.rpartition(CLOSE)[2] for each in (*ask.instructions, *conversation)]
        texts += map(json.dumps, ask.tool_use.tools)
        characters, tried = sum(map(len, texts)), _CHARACTERS_PER_TOKEN * limit
        if characters <= 2 * tried:
            return 0
        tokens = len(self._chat.encode("\n".join(texts)[:tried], opening=True))
        return tokens * characters // tried if tokens > limit else 0

    def _find(self, history: History, ask: Ask, conversation: Sequence[Message]) -> HistoryPosition:
        messages = [*ask.instructions, *conversation]
        if ask.continues:
            messages[-1] = Message("assistant", (Text(messages[-1].text),), is_prefix=True)
        return history.find(messages, ask.tool_use, ask.variables)

    def _tokens(self, place: HistoryPosition) -> Integers:
        try:
            ids = place.record.prompt(place.node)
            if not len(ids):
                raise Refusal("the messages are empty", "messages")
            check_vocabulary(ids, self._settings.vocab, self._chat)
        except UserError as error:
            raise Refusal(str(error), "messages") from error
        return ids

    def _token_limit(self, ask: Ask) -> int:
        return min(self._settings.max_new_tokens, ask.max_tokens or self._settings.max_new_tokens)

    async def _generate(self, request: Request) -> Completion:
        completion = await complete(self._engine, request, goes_on=lambda: not self._is_closed)
        if not self._is_closed:
            check_completion(request.prompt, completion)
        return completion

    def _deliver(self, call: _Call, completion: Completion) -> Answer:
        ask, name = call.ask, f"{call.request.seed:016x}"
        reading = self._read(call, completion)
        calls = [replace(each, id=f"call_{name}_{number}") for number, each in enumerate(reading.calls)]
        calls = calls if ask.tool_use.is_parallel else calls[:1]
        continued = call.conversation[-1].text if ask.continues else ""
        message = Message.of("assistant", continued + reading.text, reading.reasoning, calls)
        call.history.add_reply(call.place, completion, message)
        self._conversations[name] = [*call.conversation, message]
        self._undelivered.remove(call)
        sampled = len(completion.token_ids)
        thought = len(self._chat.encode(reading.reasoning, opening=False)) if reading.reasoning else 0
        call.answer = Answer(
            id=name,
            text=reading.text,
            reasoning=reading.reasoning,
            calls=calls,
            finish=Finish.TOOL_CALLS if calls else self._finish(ask, completion),
            stop_string=completion.stop_string,
            prompt_tokens=len(call.request.prompt),
            sampled_tokens=sampled,
            reasoning_tokens=min(thought, sampled),
        )
        call.conversation, call.ask = (), replace(ask, messages=())  # which grow with the square of the calls
        return call.answer

    def _read(self, call: _Call, completion: Completion) -> Message:
        use, last, string = call.ask.tool_use, call.place.node.message, completion.stop_string
        text = read_completion(self._chat, completion).text
        text = text if string else self._chat.without_ending(text)
        text = after_thinking(last.call_opening) + text
        is_thinking = self._chat.opens_thinking(call.request.prompt, last if last.is_prefix else None)
        # A stop string may be a call's closing tag, so it goes only afterwards.
        reading = read_reply(text, is_thinking, use.tools if use.is_allowed and completion.finished else ())
        if not all(is_shallow(each.arguments) for each in reading.calls):  # the agent could not send it back
            reading = read_reply(text, is_thinking, ())
        if string and not reading.calls:
            reading = read_reply(text.removesuffix(string), is_thinking, ())
        return reading

    def _finish(self, ask: Ask, completion: Completion) -> Finish:
        if completion.finished:
            return Finish.STOP_STRING if completion.stop_string else Finish.STOP_TOKEN
        return (
            Finish.TOKEN_LIMIT
            if len(completion.token_ids) >= self._token_limit(ask)
            else Finish.CONTEXT_LIMIT
        )

    def _listen(self, call: _Call, change: int) -> None:
        self._waited, self._waiting_since = self.seconds_waited, time.monotonic()
        self._listeners += change
        call.listeners += change

    def _prune(self, history: History, place: HistoryPosition) -> None:
        history.prune(place, [call.place for call in self._undelivered])

    def _note_failure(self, task: asyncio.Task[Completion]) -> None:
        if not task.cancelled() and (error := task.exception()):
            self.fail(error)

    def fail(self, error: BaseException) -> None:
        if not self.failure.done():
            self.failure.set_result(error)
