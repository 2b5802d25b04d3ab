"""Plays scripted replies through the real runner, graders and scorer."""

import asyncio
from contextlib import closing, contextmanager

from megarl.chat.message import Message
from megarl.concurrency import run_to_end
from megarl.config.reward import RewardConfig
from megarl.data.order import Prompt
from megarl.data.rows import Example
from megarl.engines.protocol import Completion
from megarl.rewards.grader import Grader
from megarl.rewards.scheme import Scheme
from megarl.rewards.scoring import RewardScorer
from megarl.rollout.task import SingleReply
from tests.support.running import ROOT
from tests.support.scripted import ScriptedEngine, make_runner
from tests.support.tiny import EOS, make_tokenizer

BUILT_IN = ("code", "exact_match", "format", "judge", "math", "overlong")
TOKENIZER = make_tokenizer()


def specs(names):
    return [
        name if name in BUILT_IN or ":" in name else f"{ROOT}/tests/support/rewards.py:{name}"
        for name in names
    ]


@contextmanager
def open_scorer(*names, group_fn=(), scheme=Scheme.for_training, **settings):
    config = RewardConfig(fn=specs(names), group_fn=specs(group_fn), **{"retries": 0} | settings)
    chosen = scheme(config)
    with closing(Grader(config, {part.function: part.key for part in chosen.parts})) as grader:
        yield RewardScorer(grader, chosen, steps=10)


async def score_group(scorer, replies, example, position=0, tokenizer=TOKENIZER):
    episodes = []
    for reply in replies:
        ids = [*tokenizer.encode(reply, add_special_tokens=False), EOS]
        engine = ScriptedEngine(answer=lambda request, ids=ids: Completion(ids, [-1.0] * len(ids), True))
        runner = make_runner(
            engine, SingleReply(), tokenizer, max_new_tokens=5, max_prompt_tokens=99, vocab=999
        )
        episodes.append(await runner.run(Prompt(position, example, 0), 0))
    await asyncio.gather(*map(scorer.grade, episodes))
    await scorer.finish(episodes)
    return episodes


def ask(row, conversational=False, as_written=None):
    return Example(row, [Message.of("user", "q")], "gsm8k", conversational, as_written or {})


def grade_together(scorer, replies, example, **options):
    return run_to_end(score_group(scorer, replies, example, **options))


def grade_apart(scorer, replies, example):
    """Each reply as a prompt's only episode, all at once."""

    async def every():
        return await asyncio.gather(
            *(score_group(scorer, [each], example, n) for n, each in enumerate(replies))
        )

    return [episode for (episode,) in run_to_end(every())]


def outcomes(episodes):
    return [episode.dropped or episode.score for episode in episodes]
