"""Runs one episode against its task: asks the engine for a reply, and the task for feedback, in turn."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from megarl.columns import check_columns, join_requests
from megarl.data.chat import Chat
from megarl.data.order import Prompt, derive_seed
from megarl.engines.protocol import Completion, Generator, Request, Sampling
from megarl.envs.task import Feedback, Task
from megarl.errors import UserError
from megarl.rollout.record import EpisodeRecord, Turn
from megarl.samples import Dropped, Integers, Message, Sample, Scoring, Unusable


@dataclass(frozen=True)
class EpisodeSettings:
    group_size: int
    sampling: Sampling
    max_new_tokens: int
    max_prompt_tokens: int
    max_context: int
    vocab: int
    max_turns: int


@dataclass
class Episode:
    group_id: int
    episode_id: int
    source: str
    record: EpisodeRecord | None = None  # once the task is reset
    opening: list[Message] = field(default_factory=list)
    continuation: list[Message] = field(default_factory=list)  # replies and observations, for the logs
    metrics: dict[str, float] = field(default_factory=dict)
    function_rewards: dict[str, float] = field(default_factory=dict)
    abstained: frozenset[str] = frozenset()
    cut_short: bool = False  # by the limit on turns or on the context
    dropped: Dropped | None = None

    @property
    def turns(self) -> list[Turn]:
        return self.record.turns if self.record else []

    @property
    def score(self) -> float | None:
        return None if self.dropped else sum(turn.reward for turn in self.turns)

    @property
    def response_tokens(self) -> int:
        return sum(len(turn.completion.token_ids) for turn in self.turns)

    @property
    def truncated(self) -> bool:
        return self.cut_short or not all(turn.completion.finished for turn in self.turns)

    def samples(self) -> Iterator[Sample]:
        assert self.record
        scoring = Scoring(self.source, self.function_rewards)
        return self.record.samples(self.group_id, self.episode_id, scoring)

    def note(self, feedback: Feedback) -> None:
        self.turns[-1].reward = feedback.reward
        if feedback.context is not None:
            self.continuation += [{"role": "history replaced by", "content": ""}, *feedback.context]
        self.continuation += feedback.observation
        self.metrics |= feedback.metrics
        self.function_rewards |= feedback.function_rewards
        self.abstained |= feedback.abstained


@dataclass(frozen=True)
class EpisodeRunner:
    engine: Generator
    chat: Chat
    new_task: Callable[[], Task]
    settings: EpisodeSettings

    async def run(self, prompt: Prompt, attempt: int) -> Episode:
        """`attempt` numbers the episodes of the prompt's group."""
        episode_id = prompt.position * self.settings.group_size + attempt
        episode, task = Episode(prompt.position, episode_id, prompt.example.source), self.new_task()
        try:
            with self.engine.episode():
                await self._run_turns(episode, task, prompt, attempt)
        except Unusable as unusable:
            episode.dropped = unusable.reason
        finally:
            await task.close()
        return episode

    async def _run_turns(self, episode: Episode, task: Task, prompt: Prompt, attempt: int) -> None:
        settings = self.settings
        # A group's episodes get one seed for the task, so that they face the same problem.
        episode.opening = await task.reset(prompt.example, prompt.seed % 2**31)  # as NumPy's old API needs
        episode.record = record = EpisodeRecord(self.chat, task.tools)
        node = record.append(record.root, episode.opening)
        if len(record.prompt(node)) > settings.max_prompt_tokens:
            raise Unusable(Dropped.PROMPT_TOO_LONG)
        for number in range(settings.max_turns):
            ids = record.prompt(node)
            room = settings.max_context - len(ids)
            if room <= 0:
                break
            self._check_vocabulary(ids)
            request = Request(
                order=(episode.episode_id, number),
                prompt=ids,
                max_new_tokens=min(settings.max_new_tokens, room),
                sampling=settings.sampling,
                seed=derive_seed(prompt.seed, attempt, number),
                shared_prompt=number == 0 and settings.group_size > 1,
            )
            node = record.add_reply(node, await complete(self.engine, request))
            episode.continuation.append(node.message)
            turn = record.turns[-1]
            _check(turn)
            feedback = await task.step(turn.reply)
            episode.note(feedback)
            if feedback.done:
                return
            if feedback.context is not None:
                node = record.append(record.root, feedback.context)
            node = record.append(node, feedback.observation)
        episode.cut_short = True

    def _check_vocabulary(self, ids: Integers) -> None:
        if (highest := int(ids.max())) >= self.settings.vocab:  # it would kill an SGLang server
            token = self.chat.decode([highest])
            raise UserError(f"a prompt has the token {token!r}, which the model's embedding lacks")


async def complete(engine: Generator, request: Request) -> Completion:
    """A whole turn. Each time that it is interrupted, it goes on from the tokens that it has."""
    completion = await engine.generate(request)
    while completion.interrupted:
        done = len(completion.token_ids)
        rest = await engine.generate(
            replace(
                request,
                prompt=np.append(request.prompt, completion.token_ids).astype(np.int32),
                max_new_tokens=request.max_new_tokens - done,
                seed=derive_seed(request.seed, done) if done else request.seed,
                shared_prompt=request.shared_prompt and not done,
            )
        )
        completion = replace(
            rest,
            token_ids=[*completion.token_ids, *rest.token_ids],
            logprobs=[*completion.logprobs, *rest.logprobs],
            columns=join_requests([part.columns for part in (completion, rest) if part.token_ids]),
        )
    return completion


def _check(turn: Turn) -> None:
    completion, sampled = turn.completion, len(turn.completion.token_ids)
    if not sampled:
        raise Unusable(Dropped.NO_TOKENS)
    usable = [logprob for logprob in completion.logprobs if logprob is not None and math.isfinite(logprob)]
    if not len(usable) == len(completion.logprobs) == sampled:
        raise Unusable(Dropped.MISALIGNED_LOGPROBS)
    check_columns(completion.columns, inputs=len(turn.prompt) + sampled - 1, trained=sampled)
