"""The part of `megarl check` that tries the real data, template, environment and reward."""

import asyncio
import math
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from itertools import starmap
from pathlib import Path
from statistics import fmean

import numpy as np

from megarl.cli.agent_rehearsal import rehearse_agent
from megarl.cli.recital import Recital
from megarl.cli.showing import quoted, show_lengths
from megarl.concurrency import run_to_end
from megarl.config import Config
from megarl.data.chat import Chat
from megarl.data.order import Prompt, PromptOrder
from megarl.data.rows import NO_ROWS, Example
from megarl.engines.protocol import Sampling
from megarl.errors import UserError, printable
from megarl.models.pretrained import Pretrained
from megarl.outcomes import Dropped, Failure, Owner
from megarl.rewards.builtin import references
from megarl.rollout.episode import Episode
from megarl.rollout.runner import EpisodeRunner, EpisodeSettings, shape_opening
from megarl.rollout.scoring import Scorer
from megarl.trainer.inputs import Inputs, open_inputs
from megarl.trainer.resolve import repeats_itself

_MEASURED, _PLAYED, _LISTED = 2000, 16, 3  # rows
_FAILURES = {Dropped.ENV_ERROR, Dropped.REWARD_ERROR, Dropped.TIMEOUT}


def rehearse(config: Config, source: Pretrained) -> int:
    """Prints its findings, and returns the most tokens that an episode can have."""
    rollout = config.rollout
    assert rollout.max_context
    with tempfile.TemporaryDirectory() as cache, open_inputs(config, source) as inputs:
        inputs.check_rows(Path(cache))
        inputs.use_rows(Path(cache))
        inputs.check_teacher()
        _show_rows(inputs)
        split = "train" if config.train.steps else "eval"
        rows = inputs.train if split == "train" else inputs.eval
        order = PromptOrder(
            rows or NO_ROWS, config.run.seed, True, config.data.weights if inputs.train else ()
        )
        if inputs.agents:
            rehearse_agent(inputs, split, order[0])
            return rollout.max_context
        count = _PLAYED if config.env.cls else min(len(order.dataset), _MEASURED)
        examples = [order[n].example for n in range(count)]

        def render(some: Sequence[Example]) -> list[str]:
            opened = [run_to_end(_opening(inputs, each, seed)) for seed, each in enumerate(some)]
            if all(isinstance(each, Failure) for each in opened):
                raise UserError(f"env.cls failed to reset on every row that was tried: {opened[0]}")
            return [text for text in opened if isinstance(text, str)]

        chat = inputs.chat
        longest = _show_prompts(render(examples), chat, config)
        if config.env.cls or inputs.schemes[split].parts:
            _show_rewards(_Trials(inputs, split, source), examples[:_PLAYED])
        if config.env.cls or not rows:
            return rollout.max_context
        largest = (len(chat.encode(text, opening=True)) for text in render(rows.largest(_PLAYED)))
        longest = min(max(longest, *largest), config.prompt_limit)
    return min(longest + rollout.max_new_tokens, rollout.max_context)


def _show_rows(inputs: Inputs) -> None:
    config = inputs.config
    drawn, weights = config.train.steps * config.rollout.prompts_per_step, config.data.weights
    print()
    if inputs.train and weights:
        for entry, rows, weight in zip(config.data.train, inputs.train.entries, weights, strict=True):
            share = weight / sum(weights)
            print(
                f"Rows in {entry}: {len(rows):,}; "
                f"{share:.0%} of the prompts, or {share * drawn / len(rows):.2f} epochs"
            )
    elif inputs.train:
        print(f"Rows in data.train: {len(inputs.train):,}; the run is {drawn / len(inputs.train):.2f} epochs")
    for line in inputs.describe():
        print(printable(line))
    if problem := repeats_itself(config):
        print(f"warning: {problem}")


def _show_prompts(texts: Sequence[str], chat: Chat, config: Config) -> int:
    limit = config.prompt_limit
    lengths = np.array([len(chat.encode(text, opening=True)) for text in texts])
    print(f"\nA prompt as the model sees it, in {lengths[0]:,} tokens:\n{quoted(texts[0])}")
    show_lengths("Prompt tokens", lengths, limit)
    if lengths.min() > limit:
        raise UserError("every prompt is too long; raise data.max_prompt_tokens or rollout.max_context")
    if np.median(lengths) > 0.75 * config.train.micro_batch_tokens:
        print("warning: a prompt fills most of train.micro_batch_tokens, so a group could not share it")
    return int(lengths[lengths <= limit].max())


class _Trials:
    """Plays one turn and grades it, through the code that a run uses."""

    def __init__(self, inputs: Inputs, split: str, source: Pretrained) -> None:
        self._inputs, self._stop_id = inputs, min(source.stop_ids, default=0)
        self._scorer = Scorer(
            inputs.grader,
            replace(inputs.schemes[split], on_failure=None),
            inputs.config.train.steps,
            player=inputs.config.env.cls and "env.cls",
        )
        limit, vocab = inputs.config.rollout.max_new_tokens, source.architecture.vocab
        self._settings = EpisodeSettings(
            1, Sampling(0.0), limit, sys.maxsize, sys.maxsize, vocab, max_turns=1
        )

    async def groups(self, examples: Sequence[Example]) -> list[list[Episode]]:
        """All at once, as a reward that fails pauses before each further try."""
        return await asyncio.gather(*starmap(self._group, enumerate(examples)))

    async def _group(self, number: int, example: Example) -> list[Episode]:
        """The replies are the reference answer, bare and boxed, and an empty one."""
        chat, episodes = self._inputs.chat, []
        answers = [str(answer) for answer in references(example.row)[:1]] if "answer" in example.row else []
        for text in (*answers, *(f"\\boxed{{{answer}}}" for answer in answers), ""):
            runner = EpisodeRunner(
                Recital(text, example, chat, self._stop_id), chat, self._inputs.tasks, self._settings
            )
            episodes.append(await runner.run(Prompt(number, example, number), 0))
        await asyncio.gather(*map(self._scorer.grade, episodes))
        await self._scorer.finish(episodes)
        return episodes


def _show_rewards(trials: _Trials, examples: Sequence[Example]) -> None:
    played: dict[str, list[Episode]] = {
        "the reference answer": [],
        "the same in \\boxed{}": [],
        "an empty reply": [],
    }
    for episodes in run_to_end(trials.groups(examples)):
        for label, episode in zip(list(played)[-len(episodes) :], episodes, strict=True):
            played[label].append(episode)
    print()
    means = []
    for label, episodes in played.items():
        scores = [episode.score for episode in episodes if episode.score is not None]
        means.append(fmean(scores) if scores else -math.inf)
        if episodes:
            mean = f"{means[-1]:.3g} on average" if scores else "none"
            print(f"Reward for {label}: {mean}; {len(scores)} of {len(episodes)} rows scored")
    answered = played["the reference answer"]
    for episode in sorted(answered, key=lambda each: -math.inf if each.score is None else each.score)[
        :_LISTED
    ]:
        scores_by_name = ", ".join(f"{name} {score:g}" for name, score in episode.function_rewards.items())
        outcome = episode.dropped or scores_by_name or f"{episode.score:g}"
        print(
            printable(
                f"  row {episode.example.id}, answer {str(episode.example.row['answer'])[:60]!r}: {outcome}"
            )
        )
    tried = [episode for episodes in played.values() for episode in episodes]
    if all(episode.dropped in _FAILURES or episode.failure_owner is Owner.POLICY for episode in tried):
        detail = f": {tried[0].failure}" if tried[0].failure else ""
        raise UserError(f"reward.fn or env.cls failed on every reply that was tried{detail}")
    if answered and max(means[:2]) <= means[2]:
        print(
            "warning: the answer earns no more than silence. Unless it needs a format, the reward is wrong."
        )


async def _opening(inputs: Inputs, example: Example, seed: int) -> str | Failure:
    try:
        async with inputs.tasks.open() as task:
            chat, opening = shape_opening(inputs.chat, example, await task.reset(example, seed))
    except Failure as failure:
        return failure
    return chat.render(opening.messages, opening.tools)
