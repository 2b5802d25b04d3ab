"""Plays one episode, and lays its turns out as samples."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from megarl.data.chat import Chat
from megarl.data.order import Prompt, derive_seed
from megarl.engines.protocol import Completion, Generator, Request, Sampling
from megarl.envs.task import Task
from megarl.errors import UserError
from megarl.rollout.context import Context
from megarl.samples import IGNORED, Dropped, Integers, Message, Reply, Sample, Unusable, common_prefix


@dataclass(frozen=True)
class Rules:
    """How the episodes of a collection are played."""

    group_size: int
    sampling: Sampling
    max_new_tokens: int
    max_prompt_tokens: int
    max_context: int
    vocab: int
    max_turns: int


@dataclass
class Turn:
    prompt: Integers
    completion: Completion
    reward: float = 0.0


@dataclass
class Episode:
    group_id: int
    episode_id: int
    opening: list[Message] = field(default_factory=list)
    continuation: list[Message] = field(default_factory=list)  # replies and observations
    turns: list[Turn] = field(default_factory=list)
    metrics: dict[str, float] = field(default_factory=dict)
    abstained: frozenset[str] = frozenset()
    cut_short: bool = False  # by the limit on turns or on the context
    dropped: Dropped | None = None

    @property
    def score(self) -> float | None:
        return None if self.dropped else sum(turn.reward for turn in self.turns)

    def samples(self) -> Iterator[Sample]:
        """Turns merge into one sample for as long as each prompt extends the tokens before it."""
        first = 0
        for number, turn in enumerate(self.turns, 1):
            tokens = np.append(turn.prompt, turn.completion.token_ids).astype(np.int32)
            following = self.turns[number].prompt if number < len(self.turns) else tokens[:0]
            if not len(following) > len(tokens) == common_prefix(tokens, following):
                yield self._sample(tokens, first, self.turns[first:number])
                first = number

    def _sample(self, tokens: Integers, first_turn: int, turns: Sequence[Turn]) -> Sample:
        labels = np.full(len(tokens) - 1, IGNORED, np.int32)
        logprobs, rewards = np.zeros((2, len(labels)), np.float32)
        for turn in turns:
            trained = slice(len(turn.prompt) - 1, len(turn.prompt) - 1 + len(turn.completion.token_ids))
            labels[trained], logprobs[trained] = turn.completion.token_ids, turn.completion.logprobs
            rewards[trained.stop - 1] = turn.reward
        return Sample(self.group_id, self.episode_id, first_turn, tokens[:-1], labels, logprobs, rewards)


@dataclass(frozen=True)
class Player:
    engine: Generator
    chat: Chat
    new_task: Callable[[], Task]
    rules: Rules

    async def play(self, prompt: Prompt, attempt: int) -> Episode:
        episode = Episode(prompt.position, prompt.position * self.rules.group_size + attempt)
        task = self.new_task()
        try:
            with self.engine.lane():
                await self._play(episode, task, prompt, attempt)
        except Unusable as unusable:
            episode.dropped = unusable.reason
        finally:
            await task.close()
        return episode

    async def _play(self, episode: Episode, task: Task, prompt: Prompt, attempt: int) -> None:
        rules = self.rules
        # A group's episodes get one seed for the task, so that they face the same problem.
        episode.opening = await task.reset(prompt.example, prompt.seed % 2**31)  # as NumPy's old API needs
        context = Context(self.chat, episode.opening, task.tools)
        if len(context.ids) > rules.max_prompt_tokens:
            raise Unusable(Dropped.PROMPT_TOO_LONG)
        for number in range(rules.max_turns):
            if (room := rules.max_context - len(context.ids)) <= 0:
                break
            if (highest := int(context.ids.max())) >= rules.vocab:  # it would kill an SGLang server
                token = self.chat.decode([highest])
                raise UserError(f"a prompt has the token {token!r}, which the model's embedding lacks")
            request = Request(
                order=(episode.episode_id, number),
                prompt=context.ids,
                max_new_tokens=min(rules.max_new_tokens, room),
                sampling=rules.sampling,
                seed=derive_seed(prompt.seed, attempt, number),
                shared_prompt=number == 0 and rules.group_size > 1,
            )
            turn = Turn(context.ids, await self.engine.generate(request))
            reply = self._read(turn.completion)
            episode.turns.append(turn)
            episode.continuation.append({"role": "assistant", "content": reply.text})
            _check(turn.completion)
            feedback = await task.step(reply)
            turn.reward = feedback.reward
            if feedback.context is not None:
                episode.continuation += [{"role": "history replaced by", "content": ""}, *feedback.context]
            episode.continuation += feedback.observation
            episode.metrics |= feedback.metrics
            episode.abstained |= feedback.abstained
            if feedback.done:
                return
            context.extend(reply, feedback)
        episode.cut_short = True

    def _read(self, completion: Completion) -> Reply:
        spoken = completion.token_ids[:-1] if completion.finished else completion.token_ids
        return Reply(self.chat.decode(spoken), completion.token_ids, completion.finished)


def _check(completion: Completion) -> None:
    if not completion.token_ids:
        raise Unusable(Dropped.NO_TOKENS)
    usable = [logprob for logprob in completion.logprobs if logprob is not None and math.isfinite(logprob)]
    if not len(usable) == len(completion.logprobs) == len(completion.token_ids):
        raise Unusable(Dropped.MISALIGNED_LOGPROBS)
