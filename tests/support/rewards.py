"""Reward functions as users of megarl, verl and TRL write them, and some that misbehave."""

import asyncio
import os
import re
import signal
import subprocess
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
    assert prompts[0][0]["role"] == "user" and set(columns["level"]) == {3} and set(absent) == {None}
    return [float(completion[0]["content"] == a) for completion, a in zip(completions, answer, strict=True)]


async def trl_async(completions, answer):
    return [completion == a for completion, a in zip(completions, answer, strict=True)]


def not_applicable(completions, **columns):
    return [None] * len(completions)


def unknown_arguments(text, sample, extra, more, last):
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


async def faulty_async(response, row):
    await asyncio.sleep(60 if response == "sleep" else 0.2)
    if response == "exit in a task":
        await asyncio.create_task(faulty_async("exit", row))
    return faulty(response, row)


def one_at_a_time(completions, **columns):
    return [len(completions[0])]


def starts_its_own_loop(response, row):
    return asyncio.run(asyncio.sleep(0, 1.0))


def leaves_a_child(response, row):
    return subprocess.Popen(["sleep", "600"]).pid


_LIMIT, _INSIDE = asyncio.Semaphore(4), []


async def behind_a_semaphore(response, row):
    async with _LIMIT:
        _INSIDE.append(response)
        await asyncio.sleep(0.1)
        together = len(_INSIDE)
        _INSIDE.remove(response)
    return {"score": together, "process": os.getpid()}


def fails_at_first(response, row, folder):
    marker = Path(folder, response)
    marker.write_text(marker.read_text() + "x" if marker.exists() else "x")
    if len(marker.read_text()) < int(response):
        raise ConnectionError("not yet")
    return 1


def sees_everything(response, messages, row, bonus=0):
    return {"score": len(messages) + bonus, "roles": " ".join(message["role"] for message in messages)}


class Scaled:
    def __init__(self, factor):
        self.factor = factor

    async def __call__(self, response, row):
        return self.factor * len(response)


def shortest_wins(responses, row, transcripts):
    assert [each[-1]["content"] for each in transcripts] == responses
    return [float(len(response) == min(map(len, responses))) for response in responses]


def too_few(responses, row):
    return [1.0]


def logs_as_in_trl(completions, trainer_state, log_metric, log_extra, **columns):
    log_metric("longest", max(map(len, completions)))
    log_extra("upper", [each.upper() for each in completions])
    return [trainer_state.global_step / trainer_state.max_steps] * len(completions)
