"""An engine and a task that do as they are told, for injecting faults and timing."""

import asyncio
from contextlib import nullcontext

from megarl.chat.message import Message
from megarl.chat.template import Chat
from megarl.data.order import PromptOrder
from megarl.data.rows import Example
from megarl.engines.protocol import Completion, Sampling
from megarl.generation.collector import Collector
from megarl.generation.scheduler import StepDemand
from megarl.outcomes import Cause, Failure
from megarl.rewards.scheme import Scheme
from megarl.rewards.scoring import RewardScorer
from megarl.rollout.runner import EpisodeRunner, EpisodeSettings
from megarl.rollout.task import Feedback, FirstMessages
from tests.support.tiny import EOS, make_tokenizer

GROUP_SIZE = 3
TOKENIZER = make_tokenizer()
NO_REWARDS = RewardScorer(None, Scheme())


class ScriptedEngine:
    """Episode `k` of a group replies with the digit `k`, unless `answer` says otherwise."""

    def __init__(self, leaders=(0,), lockstep=False, answer=None, delay=lambda request: 0, cache_tokens=None):
        self.cache_tokens = cache_tokens
        self.leaders, self.lockstep, self.answer, self.delay = leaders, lockstep, answer, delay
        self.requests, self.running, self.most_at_once = [], 0, 0

    def episode(self, episode_id):
        return nullcontext()

    async def interrupt(self, request):
        pass

    def rest(self):
        pass

    async def generate(self, request):
        self.requests.append(request)
        self.running += 1
        self.most_at_once = max(self.most_at_once, self.running)
        await asyncio.sleep(self.delay(request))
        self.running -= 1
        ids = [*TOKENIZER.encode(str(request.order[0] % GROUP_SIZE)), EOS]
        return (self.answer and self.answer(request)) or Completion(ids, [-0.5] * len(ids), True)


class ScriptedTask:
    """A row lists its episodes' scores; None is unscorable."""

    def open(self, alone=False):
        return nullcontext(ScriptedTask())

    async def reset(self, example, seed):
        self.scores = example.row["scores"]
        return FirstMessages(example.messages)

    async def step(self, reply):
        if (score := self.scores[int(reply.text[0])]) is None:
            raise Failure(Cause.UNSCORABLE)
        return Feedback(score, done=True)


def make_runner(engine, tasks=None, tokenizer=None, **limits):
    settings = (
        dict(
            group_size=GROUP_SIZE,
            max_new_tokens=8,
            max_prompt_tokens=20,
            max_context=100,
            vocab=101,
            max_turns=8,
        )
        | limits
    )
    return EpisodeRunner(
        engine,
        Chat(tokenizer or make_tokenizer()),
        EpisodeSettings(sampling=Sampling(1.0), grammars=None, **settings),
        tasks or ScriptedTask(),
    )


def make_prompts(scores, texts=None):
    texts = texts or ["q"] * len(scores)
    examples = [
        Example({"scores": s}, [Message.of("user", t)], "test") for s, t in zip(scores, texts, strict=True)
    ]
    return PromptOrder(examples, seed=0, shuffle=False)


def make_collector(mesh, scores, acceptance, demand, engine=None, texts=None, concurrency=64, recover=None):
    return Collector(
        make_runner(engine or ScriptedEngine()),
        NO_REWARDS,
        make_prompts(scores, texts),
        acceptance,
        demand,
        concurrency,
        mesh.job,
        recover,
    )


def collect(mesh, files, scores, acceptance, wanted=1, **options):
    """The first step's groups."""
    return make_collector(mesh, scores, acceptance, StepDemand(wanted, max_refill=10), **options).collect(
        1, files
    )
