"""The part of `megarl check` that tries the real data, template, environment and reward."""

import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from statistics import fmean
from textwrap import indent

import numpy as np

from megarl.config import Config
from megarl.data.chat import Chat
from megarl.data.dataset import Dataset, build_dataset
from megarl.data.files import find_files
from megarl.data.order import PromptOrder
from megarl.data.rows import Example
from megarl.envs.hosted import open_tasks
from megarl.envs.task import Task
from megarl.errors import UserError
from megarl.models.pretrained import Pretrained
from megarl.rollout.loop import run_to_end
from megarl.samples import Reply, Unusable

_MEASURED, _PLAYED, _SHOWN = 2000, 16, 1500


def rehearse(config: Config, source: Pretrained) -> int:
    """Prints its findings, and returns the most tokens that an episode can have."""
    data, rollout = config.data, config.rollout
    assert rollout.max_context
    chat = Chat(source.tokenizer, data.chat_template, data.chat_template_kwargs)
    with ExitStack() as stack:
        cache = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        new_task = stack.enter_context(open_tasks(config))
        rows = {
            split: Dataset(
                build_dataset(find_files(files, f"data.{split}"), data, cache / split, not config.env.cls)
            )
            for split, files in {"train": data.train, "eval": data.eval}.items()
            if files
        }
        order = PromptOrder(rows.get("train") or [Example({}, [], "env")], config.run.seed, True)
        examples = [
            order[n].example for n in range(min(len(order.dataset), _PLAYED if config.env.cls else _MEASURED))
        ]
        print()
        for split, dataset in rows.items():
            epochs = f"; the run is {config.train.steps * rollout.prompts_per_step / len(dataset):.2f} epochs"
            print(f"Rows in data.{split}: {len(dataset):,}{epochs * (split == 'train')}")
        openings = [run_to_end(_opening(new_task(), example, chat)) for example in examples]
        longest = _show_prompts([text for text in openings if text is not None], chat, config)
        _show_rewards(new_task, examples[:_PLAYED], chat, config)
    return (
        rollout.max_context if config.env.cls else min(longest + rollout.max_new_tokens, rollout.max_context)
    )


def _show_prompts(texts: Sequence[str], chat: Chat, config: Config) -> int:
    if not texts:
        raise UserError("env.cls failed to reset on every row that was tried")
    assert config.rollout.max_context
    limit = config.data.max_prompt_tokens or config.rollout.max_context - config.rollout.max_new_tokens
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
    return int(lengths[lengths <= limit].max())


def _show_rewards(
    new_task: Callable[[], Task], examples: Sequence[Example], chat: Chat, config: Config
) -> None:
    answered = [
        (example, str(example.row["answer"])) for example in examples if example.row.get("answer") is not None
    ]
    means = {}
    print()
    for label, replies in {
        "the reference answer": answered,
        "an empty reply": [(e, "") for e in examples],
    }.items():
        scores = [run_to_end(_score(new_task(), example, text, chat)) for example, text in replies]
        if usable := [score for score in scores if score is not None]:
            means[label] = fmean(usable)
        if replies:
            mean = f"{means[label]:.3g} on average" if usable else "none"
            print(f"Reward for {label}: {mean}; {len(usable)} of {len(replies)} rows scored")
    if not (means or config.env.cls):
        raise UserError("reward.fn gave no score for any reply that was tried")
    if len(means) == 2 and means["the reference answer"] <= means["an empty reply"]:
        print(
            "warning: the answer earns no more than silence. Unless the reward wants a format, it is wrong."
        )


async def _opening(task: Task, example: Example, chat: Chat) -> str | None:
    try:
        return chat.render(await task.reset(example, 0), task.tools)
    except Unusable:
        return None
    finally:
        await task.close()


async def _score(task: Task, example: Example, text: str, chat: Chat) -> float | None:
    """Of the first turn."""
    try:
        await task.reset(example, 0)
        return (await task.step(Reply(text, chat.encode(text, opening=False), True))).reward
    except Unusable:
        return None
    finally:
        await task.close()
