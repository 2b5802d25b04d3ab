"""Runs an episode against its task, alternating between the engine's replies and the task's feedback."""

import asyncio
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Protocol

from megarl.chat.message import as_dicts
from megarl.chat.reasoning import closes_reasoning
from megarl.chat.replies import with_replies_parsed
from megarl.chat.template import Chat
from megarl.columns import check_columns
from megarl.data.order import Prompt, derive_seed
from megarl.data.rows import Example
from megarl.distributed.groups import HostGroup
from megarl.engines.grammar import GrammarCompiler
from megarl.engines.protocol import Completion, Generator, Request, Sampling
from megarl.engines.stopping import StopStrings
from megarl.errors import UserError
from megarl.images import PromptImages
from megarl.outcomes import REPEATS, Cause, Failure
from megarl.processes.retries import Tries
from megarl.rollout.attempt import Attempt
from megarl.rollout.endings import end_at_limit, end_in_failure
from megarl.rollout.episode import Episode
from megarl.rollout.record import EpisodeRecord
from megarl.rollout.task import FirstMessages, Task, Tasks
from megarl.samples import Ending, Integers

_RETRIES = 2  # of an environment or an agent that fails before the policy's first reply
_MAX_ISOLATED = 8  # episodes at a time that run in a process of their own


@dataclass(frozen=True)
class EpisodeSettings:
    """The sampling settings and limits of a runner's episodes."""

    group_size: int
    sampling: Sampling
    max_new_tokens: int
    max_prompt_tokens: int
    max_context: int
    vocab: int
    max_turns: int
    grammars: GrammarCompiler  # for agents' requests with a schema
    is_trained: bool = True  # False in evaluation and serving
    on_limit: str = "floor"
    on_error: str = "floor"
    stop: StopStrings | None = None

    def episode_id(self, prompt: Prompt, attempt: int) -> int:
        return prompt.position * self.group_size + attempt

    def request(
        self, prompt: Prompt, attempt: int, turn: int, ids: Integers, images: PromptImages | None = None
    ) -> Request:
        return Request(
            order=(self.episode_id(prompt, attempt), turn),
            prompt=ids,
            max_new_tokens=min(self.max_new_tokens, self.max_context - len(ids)),
            sampling=self.sampling,
            seed=derive_seed(prompt.seed, attempt, turn),
            shared_prompt=turn == 0 and self.group_size > 1,
            stop=self.stop,
            images=images,
        )


@dataclass(frozen=True)
class Runner(ABC):
    """Plays episodes. `EpisodeRunner` plays them against a task, and `AgentRunner` runs a user's agent."""

    engine: Generator
    chat: Chat
    settings: EpisodeSettings

    async def run(self, prompt: Prompt, attempt: int) -> Episode:
        """Returns the episode, not yet graded. `attempt` is its index in the prompt's group.

        The episode is rerun until it succeeds or its failure is final.
        """
        tries, alone = Tries(_RETRIES), False
        while True:
            episode = Episode(prompt.position, self.settings.episode_id(prompt, attempt), prompt.example)
            try:
                await self._play(episode, prompt, attempt, alone)
            except Failure as failure:
                if owner := await tries.final_owner(failure, acts_for_policy=bool(episode.turns)):
                    end_in_failure(episode, failure, owner, self.settings.on_error)
                    return episode
                alone |= failure.cause is Cause.KILLED or tries.repeats[Cause.LOST] >= REPEATS
            else:
                return episode

    @abstractmethod
    async def _play(self, episode: Episode, prompt: Prompt, attempt: int, alone: bool) -> None:
        """Fills in the episode or raises `Failure`. With `alone`, it uses its own process."""

    def _conclude(self, episode: Episode, has_answer: bool, opening: str = "") -> None:
        """Prepares the episode for the reward functions, or applies `on_limit` if it has no answer.

        `opening` is the prefix of a required tool call, and is graded as part of the last reply.
        """
        if not has_answer and self.settings.on_limit != "grade":
            end_at_limit(episode, self.settings.on_limit)
            return
        example, is_parsed = episode.example, episode.tools or self.chat.has_response_template
        episode.attempt = Attempt(
            row=example.row,
            messages=as_dicts(episode.opening),
            response=opening + _text_to_grade(self.chat, episode),
            token_ids=list(episode.turns[-1].reply.token_ids),
            continuation=episode.continuation,
            source=example.source,
            conversational=example.conversational,
            as_written=example.as_written,
            parsed=with_replies_parsed(episode.continuation, episode.tools) if is_parsed else None,
            max_new_tokens=self.settings.max_new_tokens,
        )


class Scorer(Protocol):
    """Gives played episodes their rewards."""

    steps_done: int  # the training steps so far, which a reward function may ask for

    def on_device(self) -> AbstractContextManager[None]:
        """A context in which the engine generates, and a reward model may use the device too."""

    async def grade(self, episode: Episode) -> None:
        """Scores one episode, as soon as it has ended."""

    async def finish(self, episodes: Sequence[Episode]) -> None:
        """Completes the scores of a group, once each of its episodes has been graded."""

    def check_outage(self, ranks: HostGroup) -> None:
        """Raises if a reward, an environment or an agent is down. All ranks call this together."""


@dataclass(frozen=True)
class EpisodeRunner(Runner):
    """The `Runner` for single replies and for environments."""

    tasks: Tasks
    # One for each runner, since training episodes keep their slots while they wait for an evaluation.
    _isolated_slots: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(_MAX_ISOLATED))

    async def _play(self, episode: Episode, prompt: Prompt, attempt: int, alone: bool) -> None:
        async with self._isolated_slots if alone else nullcontext(), self.tasks.open(alone) as task:
            with self.engine.episode(episode.episode_id):
                await self._run_turns(episode, task, prompt, attempt)
        self._conclude(episode, has_answer=not episode.cut_short)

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
            if len(ids) >= settings.max_context:
                episode.ending = Ending.CONTEXT_LIMIT
                return
            check_vocabulary(ids, settings.vocab, chat)
            request = settings.request(prompt, attempt, number, ids, record.images)
            node = record.add_reply(node, await complete(self.engine, request))
            turn = record.turns[-1]
            reply = replace(turn.reply, text=_text_to_grade(chat, episode))
            episode.note_reply(reply.text)
            check_completion(ids, turn.completion)
            feedback = await task.step(reply)
            episode.note_feedback(feedback)
            if feedback.done:
                episode.ending = Ending.FINISHED if reply.finished else Ending.TOKEN_LIMIT
                return
            if feedback.context is not None:
                node = record.append(record.root, feedback.context)
            node = record.append(node, feedback.observation)
        episode.ending = Ending.TURN_LIMIT


def task_seed(prompt: Prompt) -> int:
    """The seed that all episodes of a group share, so that they face the same problem."""
    return prompt.seed % 2**31  # as NumPy's old API needs


def check_vocabulary(ids: Integers, vocab: int, chat: Chat) -> None:
    if (highest := int(ids.max())) >= vocab:  # such an id would kill an SGLang server
        token = chat.decode([highest])
        raise UserError(f"a prompt has the token {token!r}, which the model's embedding lacks")


def shape_opening(chat: Chat, example: Example, opening: FirstMessages) -> tuple[Chat, FirstMessages]:
    """Adds the row's template variables and tools. A row's final assistant message becomes a prefix."""
    messages = list(opening.messages)
    if messages[-1].role == "assistant" and messages[-1:] == example.messages[-1:]:
        messages[-1] = replace(messages[-1], is_prefix=True)
    tools = [*opening.tools, *(tool for tool in example.tools if tool not in opening.tools)]
    return chat.with_variables(example.template_variables), FirstMessages(messages, tools)


async def complete(
    engine: Generator, request: Request, should_resume: Callable[[], bool] = lambda: True
) -> Completion:
    """Samples a whole turn. After each interruption, it resumes from the tokens sampled so far."""
    completion = await engine.generate(request)
    while completion.interrupted and should_resume():
        completion = completion.followed_by(await engine.generate(request.after(completion.token_ids)))
    return completion


def _text_to_grade(chat: Chat, episode: Episode) -> str:
    """The text of the last reply. A stop string is kept, even if it is a special token.

    If the prompt opened `<think>` and the reply never closes it, the tag is prepended. A reward function
    would otherwise take the reasoning for an answer.
    """
    turn, prefix = episode.turns[-1], episode.opening[-1] if len(episode.turns) == 1 else None
    text = turn.reply.text if turn.reply.stop_string else chat.without_ending(turn.reply.text)
    is_unfinished = not closes_reasoning(text) and chat.opens_thinking(turn.prompt, prefix)
    return chat.tags.open + text if is_unfinished else text


def check_completion(prompt: Integers, completion: Completion) -> None:
    sampled = len(completion.token_ids)
    if not sampled:
        raise Failure(Cause.NO_TOKENS)
    usable = [logprob for logprob in completion.logprobs if logprob is not None and math.isfinite(logprob)]
    if not len(usable) == len(completion.logprobs) == sampled:
        raise Failure(Cause.MISALIGNED_LOGPROBS)
    check_columns(completion.columns, inputs=len(prompt) + sampled - 1, trained=sampled)
