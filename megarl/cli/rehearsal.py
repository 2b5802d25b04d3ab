"""The part of `megarl check` that tries the real data, template, environment and reward."""

import math
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean
from textwrap import indent

import numpy as np

from megarl.concurrency import run_to_end
from megarl.config import Config
from megarl.data.chat import Chat
from megarl.data.order import PromptOrder
from megarl.data.rows import NO_ROWS, Example
from megarl.envs.task import Task
from megarl.errors import UserError
from megarl.models.pretrained import Pretrained
from megarl.rewards.builtin import references
from megarl.samples import Dropped, Reply, Unusable
from megarl.trainer.inputs import open_inputs

_MEASURED, _PLAYED, _SHOWN = 2000, 16, 1500


def rehearse(config: Config, source: Pretrained) -> int:
    """Prints its findings, and returns the most tokens that an episode can have."""
    rollout = config.rollout
    assert rollout.max_context
    with tempfile.TemporaryDirectory() as cache, open_inputs(config, source) as inputs:
        inputs.check_rows(Path(cache))
        inputs.use_rows(Path(cache))
        chat, new_task = inputs.chat, inputs.new_task
        assert new_task
        print()
        if inputs.train:
            epochs = config.train.steps * rollout.prompts_per_step / len(inputs.train)
            print(f"Rows in data.train: {len(inputs.train):,}; the run is {epochs:.2f} epochs")
        if inputs.eval:
            print(f"Rows in data.eval: {len(inputs.eval):,}")
        order = PromptOrder(inputs.train or NO_ROWS, config.run.seed, True)
        count = _PLAYED if config.env.cls else min(len(order.dataset), _MEASURED)
        examples = [order[n].example for n in range(count)]

        def render(some: Sequence[Example]) -> list[str]:
            texts = (run_to_end(_opening(new_task(), each, seed, chat)) for seed, each in enumerate(some))
            return [text for text in texts if text is not None]

        longest = _show_prompts(render(examples), chat, config)
        _show_rewards(new_task, examples[:_PLAYED], chat)
        if config.env.cls or not inputs.train:
            return rollout.max_context
        largest = (len(chat.encode(text, opening=True)) for text in render(inputs.train.largest(_PLAYED)))
        longest = min(max(longest, *largest), config.prompt_limit)
    return min(longest + rollout.max_new_tokens, rollout.max_context)


def _show_prompts(texts: Sequence[str], chat: Chat, config: Config) -> int:
    if not texts:
        raise UserError("env.cls failed to reset on every row that was tried")
    limit = config.prompt_limit
    lengths = np.array([len(chat.encode(text, opening=True)) for text in texts])
    text = (
        texts[0] if len(texts[0]) <= _SHOWN else f"{texts[0][: _SHOWN // 2]} [...] {texts[0][-_SHOWN // 2 :]}"
    )
    print(
        f"\nA prompt as the model sees it, in {lengths[0]:,} tokens:\n{indent(text, '  | ', lambda _: True)}"
    )
    spread = ", ".join(f"{p}% {np.percentile(lengths, p, method='higher'):,}" for p in (50, 90, 99, 100))
    print(f"\nPrompt tokens, over {len(texts):,} rows: {spread}")
    print(f"Skipped for being over {limit:,} tokens: {(lengths > limit).sum():,} of those")
    if lengths.min() > limit:
        raise UserError("every prompt is too long; raise data.max_prompt_tokens or rollout.max_context")
    if np.median(lengths) > 0.75 * config.train.micro_batch_tokens:
        print("warning: a prompt fills most of train.micro_batch_tokens, so a group could not share it")
    return int(lengths[lengths <= limit].max())


def _show_rewards(new_task: Callable[[], Task], examples: Sequence[Example], chat: Chat) -> None:
    answered = [
        (each, str(answer))
        for each in examples
        if "answer" in each.row
        for answer in references(each.row)[:1]
    ]
    trials = {
        "the reference answer": answered,
        "the same in \\boxed{}": [(example, f"\\boxed{{{answer}}}") for example, answer in answered],
        "an empty reply": [(example, "") for example in examples],
    }
    means, outcomes = [], set()
    print()
    for label, replies in trials.items():
        results = [run_to_end(_score(new_task(), *reply, seed, chat)) for seed, reply in enumerate(replies)]
        scores = [result for result in results if not isinstance(result, Dropped)]
        means.append(fmean(scores) if scores else -math.inf)
        outcomes |= set(results)
        if replies:
            mean = f"{means[-1]:.3g} on average" if scores else "none"
            print(f"Reward for {label}: {mean}; {len(scores)} of {len(replies)} rows scored")
    if outcomes <= {Dropped.ENV_ERROR, Dropped.REWARD_ERROR, Dropped.TIMEOUT}:
        raise UserError("reward.fn or env.cls failed on every reply that was tried")
    if answered and max(means[:2]) <= means[2]:
        print(
            "warning: the answer earns no more than silence. Unless it needs a format, the reward is wrong."
        )


async def _opening(task: Task, example: Example, seed: int, chat: Chat) -> str | None:
    try:
        return chat.render(await task.reset(example, seed), task.tools)
    except Unusable:
        return None
    finally:
        await task.close()


async def _score(task: Task, example: Example, text: str, seed: int, chat: Chat) -> float | Dropped:
    """Of the first turn."""
    try:
        await task.reset(example, seed)
        return (await task.step(Reply(text, chat.encode(text, opening=False), True))).reward
    except Unusable as unusable:
        return unusable.reason
    finally:
        await task.close()
