"""Runs one episode against its task: asks the engine for a reply, and the task for feedback, in turn."""

import asyncio
import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Protocol

from megarl.chat.message import as_dicts
from megarl.chat.reasoning import OPEN, closes_reasoning
from megarl.chat.replies import with_replies_parsed
from megarl.chat.template import Chat
from megarl.columns import check_columns
from megarl.data.order import Prompt, derive_seed
from megarl.data.rows import Example
from megarl.distributed.groups import HostGroup
from megarl.engines.protocol import Completion, Generator, Request, Sampling
from megarl.engines.stopping import StopStrings
from megarl.errors import UserError
from megarl.outcomes import Cause, Failure
from megarl.rollout.attempt import Attempt
from megarl.rollout.endings import end_at_limit, play_until_it_counts
from megarl.rollout.episode import Episode
from megarl.rollout.record import EpisodeRecord
from megarl.rollout.task import FirstMessages, Task, Tasks
from megarl.samples import Ending, Integers

_ALONE_AT_ONCE = 8


@dataclass(frozen=True)
class EpisodeSettings:
    group_size: int
    sampling: Sampling
    max_new_tokens: int
    max_prompt_tokens: int
    max_context: int
    vocab: int
    max_turns: int
    on_limit: str = "floor"
    on_error: str = "floor"
    stop: StopStrings | None = None


class Runner(Protocol):
    """`EpisodeRunner`, or what runs a user's agent."""

    @property
    def engine(self) -> Generator: ...

    @property
    def settings(self) -> EpisodeSettings: ...

    def through(self, engine: Generator) -> "Runner":
        """The same, but its requests go to `engine`."""

    async def run(self, prompt: Prompt, attempt: int) -> Episode:
        """`attempt` numbers the episodes of the prompt's group. The reward functions have yet to grade it."""


class Scorer(Protocol):
    """Gives played episodes their rewards."""

    steps_done: int  # the training steps so far, which a reward function may ask for

    async def grade(self, episode: Episode) -> None:
        """Scores one episode, as soon as it has ended."""

    async def finish(self, episodes: Sequence[Episode]) -> None:
        """Completes the scores of a group, once each of its episodes has been graded."""

    def check_outage(self, ranks: HostGroup) -> None:
        """Raises if a reward, an environment or an agent is down. All ranks call this together."""


@dataclass(frozen=True)
class EpisodeRunner:
    engine: Generator
    chat: Chat
    tasks: Tasks
    settings: EpisodeSettings
    # Its own, as training's episodes keep theirs while they wait for an evaluation.
    _places_alone: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(_ALONE_AT_ONCE))

    def through(self, engine: Generator) -> "EpisodeRunner":
        return replace(self, engine=engine)

    async def run(self, prompt: Prompt, attempt: int) -> Episode:
        episode_id = prompt.position * self.settings.group_size + attempt

        async def play(episode: Episode, alone: bool) -> None:
            async with self._places_alone if alone else nullcontext(), self.tasks.open(alone) as task:
                with self.engine.episode(episode_id):
                    await self._run_turns(episode, task, prompt, attempt)
            conclude(episode, self.chat, self.settings, has_answer=not episode.cut_short)

        new_episode = partial(Episode, prompt.position, episode_id, prompt.example)
        return await play_until_it_counts(new_episode, play, self.settings.on_error)

    async def _run_turns(self, episode: Episode, task: Task, prompt: Prompt, attempt: int) -> None:
        settings = self.settings
        opening = await task.reset(prompt.example, task_seed(prompt))
        episode.opening = opening.messages
        chat, shaped = shape_opening(self.chat, prompt.example, opening)
        episode.record = record = EpisodeRecord(chat, shaped.tools)
        episode.tools = shaped.tools
        node = record.append(record.root, shaped.messages)
        if len(record.prompt(node)) > settings.max_prompt_tokens:
            raise Failure(Cause.PROMPT_TOO_LONG)
        for number in range(settings.max_turns):
            ids = record.prompt(node)
            room = settings.max_context - len(ids)
            if room <= 0:
                episode.ending = Ending.CONTEXT_LIMIT
                return
            check_vocabulary(ids, settings.vocab, chat)
            request = Request(
                order=(episode.episode_id, number),
                prompt=ids,
                max_new_tokens=min(settings.max_new_tokens, room),
                sampling=settings.sampling,
                seed=derive_seed(prompt.seed, attempt, number),
                shared_prompt=number == 0 and settings.group_size > 1,
                stop=settings.stop,
            )
            node = record.add_reply(node, await complete(self.engine, request))
            turn = record.turns[-1]
            reply = replace(turn.reply, text=_text_to_grade(chat, episode))
            episode.note_reply(reply.text)
            check_completion(ids, turn.completion)
            feedback = await task.step(reply)
            episode.note(feedback)
            if feedback.done:
                episode.ending = Ending.FINISHED if reply.finished else Ending.TOKEN_LIMIT
                return
            if feedback.context is not None:
                node = record.append(record.root, feedback.context)
            node = record.append(node, feedback.observation)
        episode.ending = Ending.TURN_LIMIT


def task_seed(prompt: Prompt) -> int:
    """One for all of a group's episodes, so that they face the same problem."""
    return prompt.seed % 2**31  # as NumPy's old API needs


def conclude(episode: Episode, chat: Chat, settings: EpisodeSettings, has_answer: bool) -> None:
    """Readies it for the reward functions, or applies `on_limit`."""
    if has_answer or settings.on_limit == "grade":
        episode.attempt = _attempt(episode, chat, settings.max_new_tokens)
    else:
        end_at_limit(episode, settings.on_limit)


def _attempt(episode: Episode, chat: Chat, max_new_tokens: int) -> Attempt:
    example, last = episode.example, episode.turns[-1]
    tools = episode.tools
    is_parsed = tools or chat.has_response_template
    return Attempt(
        row=example.row,
        messages=as_dicts(episode.opening),
        response=_text_to_grade(chat, episode),
        token_ids=list(last.reply.token_ids),
        continuation=episode.continuation,
        source=example.source,
        conversational=example.conversational,
        as_written=example.as_written,
        parsed=with_replies_parsed(episode.continuation, tools) if is_parsed else None,
        max_new_tokens=max_new_tokens,
    )


def check_vocabulary(ids: Integers, vocab: int, chat: Chat) -> None:
    if (highest := int(ids.max())) >= vocab:  # it would kill an SGLang server
        raise UserError(
            f"a prompt has the token {chat.decode([highest])!r}, which the model's embedding lacks"
        )


def shape_opening(chat: Chat, example: Example, opening: FirstMessages) -> tuple[Chat, FirstMessages]:
    """With the row's own template variables and tools. The assistant's closing words are continued."""
    messages = list(opening.messages)
    if messages[-1].role == "assistant" and messages[-1:] == example.messages[-1:]:
        messages[-1] = replace(messages[-1], is_prefix=True)
    tools = [*opening.tools, *(tool for tool in example.tools if tool not in opening.tools)]
    return chat.with_variables(example.template_variables), FirstMessages(messages, tools)


async def complete(
    engine: Generator, request: Request, goes_on: Callable[[], bool] = lambda: True
) -> Completion:
    """A whole turn. Each time that it is interrupted, it goes on from the tokens that it has."""
    completion = await engine.generate(request)
    while completion.interrupted and goes_on():
        completion = completion.followed_by(await engine.generate(request.after(completion.token_ids)))
    return completion


def _text_to_grade(chat: Chat, episode: Episode) -> str:
    """The last reply. A stop string stays, also if it is a special token.

    If the reply never leaves reasoning that its prompt has opened, `<think>` is put in front of it. Else
    whoever reads it would take that reasoning for an answer.
    """
    turn, prefix = episode.turns[-1], episode.opening[-1] if len(episode.turns) == 1 else None
    text = turn.reply.text if turn.reply.stop_string else chat.without_ending(turn.reply.text)
    is_unfinished = not closes_reasoning(text) and chat.opens_thinking(turn.prompt, prefix)
    return OPEN + text if is_unfinished else text


def check_completion(prompt: Integers, completion: Completion) -> None:
    sampled = len(completion.token_ids)
    if not sampled:
        raise Failure(Cause.NO_TOKENS)
    usable = [logprob for logprob in completion.logprobs if logprob is not None and math.isfinite(logprob)]
    if not len(usable) == len(completion.logprobs) == sampled:
        raise Failure(Cause.MISALIGNED_LOGPROBS)
    check_columns(completion.columns, inputs=len(prompt) + sampled - 1, trained=sampled)
