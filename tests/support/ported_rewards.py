"""Reward functions in the styles of TRL's and verl's documentation."""

import asyncio
import re


def trl_format(completions, **kwargs):
    return [1.0 if re.match(r"^<a>.*</a>$", each[0]["content"]) else 0.0 for each in completions]


def trl_rank(prompts, completions, completion_ids, **kwargs):
    lengths = [len(ids) for ids in completion_ids]
    return [sum(other < own for other in lengths) / len(prompts) for own in lengths]


async def trl_curriculum(completions, ground_truth, trainer_state=None, **kwargs):
    await asyncio.sleep(0)
    progress = trainer_state.global_step / trainer_state.max_steps
    return [
        (truth in each[0]["content"]) + progress
        for each, truth in zip(completions, ground_truth, strict=True)
    ]


def verl_single(data_source, solution_str, ground_truth, extra_info=None, format_score=0.0):
    return {
        "score": 1.0 if ground_truth in solution_str else format_score * extra_info["level"],
        "pred": solution_str,
    }


def verl_batch(data_sources, solution_strs, ground_truths, extra_infos, format_score=0.0):
    assert set(data_sources) == {"gsm8k"} and extra_infos[0]["level"] == 2
    right = [truth in text for text, truth in zip(solution_strs, ground_truths, strict=True)]
    return [each / sum(right) + format_score for each in right]
