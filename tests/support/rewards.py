"""Reward functions as users of megarl, verl and TRL write them, and some that misbehave."""

import asyncio
import os
import re
import signal
import sys
import time
from pathlib import Path


def ours(response, row):
    return response == row["answer"]


async def ours_async(response, row):
    await asyncio.sleep(0)
    return {"score": float(response == row["answer"]), "length": len(response)}


def verl(data_source, solution_str, ground_truth, extra_info=None):
    assert (data_source, extra_info) == ("gsm8k", {"n": 7})
    return {
        "score": int(solution_str == ground_truth),
        "acc": solution_str == ground_truth,
        "pred": solution_str,
    }


async def verl_async(source, solution, truth, extra):
    return float(solution == truth)


def verl_grader(model_output, ground_truth, timeout_score=0):
    return model_output == ground_truth


def trl(prompts, completions, answer, absent, **columns):
    assert prompts[0][0]["role"] == "user" and columns["level"] == [3] and absent == [None]
    return [float(completion[0]["content"] == a) for completion, a in zip(completions, answer, strict=True)]


async def trl_async(completions, answer):
    return [completion == a for completion, a in zip(completions, answer, strict=True)]


def not_applicable(completions, **columns):
    return [None] * len(completions)


def one_argument(response):
    return 0


def faulty(response, row):
    match response:
        case "raise":
            raise ValueError("broken")
        case "exit":
            sys.exit(0)
        case "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        case "loop":
            re.fullmatch("(a*)*b", "a" * 200)  # inside C code, where no signal handler runs
    odd = {"none": None, "nan": float("nan"), "huge": 1e300, "text": "1"}
    return odd[response] if response in odd else float(response)


def meet(folder, row):
    """Returns only once three processes are inside it."""
    Path(folder, str(os.getpid())).touch()
    while len(os.listdir(folder)) < 3:
        time.sleep(0.01)
    return 3


def unreliable(response, row):
    """By its row: hangs, crashes, raises or is unscorable for a reply, or scores it."""
    fault = row["fault"] if sum(map(ord, response)) % 2 else None
    return faulty(fault, row) if fault else sum(map(ord, response)) % 7 / 6
