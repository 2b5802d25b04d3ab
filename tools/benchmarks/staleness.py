"""Trained tokens a second with `rollout.max_staleness`, beside a synchronous run of the same episodes.

The weights are random and the rate is 0, so both runs sample the same tokens, and a reply ends at its limit.
A run is timed whole, with the steps that fill and empty its queue.
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

import megarl
from megarl.engines.protocol import Completion, Generator, Request
from megarl.rollout import runner
from tools.benchmarks.models import write_model
from tools.benchmarks.turns import SHAPE
from tools.benchmarks.workloads import read_steps

SMOLLM2_135M = dict(
    model_type="llama",
    vocab_size=49_152,
    hidden_size=576,
    intermediate_size=1536,
    num_hidden_layers=30,
    num_attention_heads=9,
    num_key_value_heads=3,
    tie_word_embeddings=True,
)
MODELS = {"4M": SHAPE, "135M": SMOLLM2_135M}
# The tokens of a usual reply and of one in twenty, and the tool calls of an episode.
WORKLOADS = {"tools": (4, 4, 2), "long-tail": (16, 256, 0), "even": (16, 16, 0)}


class Tools:
    """Each call takes 0.1 s, and 5 s one time in twenty."""

    def __init__(self, calls: int) -> None:
        self._calls = calls

    def reset(self, row: dict[str, Any], seed: int) -> str:
        return f"This is task {seed:010}."

    def step(self, reply: str) -> megarl.Step:
        draw = random.Random(reply)
        if not self._calls:
            return megarl.Step(reward=draw.random(), done=True)
        self._calls -= 1
        time.sleep(5 if draw.random() < 0.05 else 0.1)
        return megarl.Step("ok")


def train(workload: str) -> None:
    """The step-wise recipe, with each reply's limit drawn from its seed."""
    from megarl.recipes.stepwise.__main__ import train

    usual, rare, _ = WORKLOADS[workload]
    complete = runner.complete

    async def complete_with_own_limit(engine: Generator, request: Request) -> Completion:
        draw = random.Random(request.seed)
        limit = rare if draw.random() < 0.05 else usual
        if rare > usual == limit:
            limit += draw.randint(-4, 4)
        return await complete(engine, replace(request, max_new_tokens=limit))

    with patch.object(runner, "complete", complete_with_own_limit):
        megarl.launch(train)


def tokens_per_second(workload: str, model: str, staleness: int, options: argparse.Namespace) -> float:
    with tempfile.TemporaryDirectory() as folder:
        settings = [
            f"model.path={model}",
            f"run.dir={folder}",
            "env.cls=tools.benchmarks.staleness:Tools",
            f"env.args.calls={WORKLOADS[workload][2]}",
            f"rollout.engine={options.engine}",
            f"rollout.max_staleness={staleness}",
            f"rollout.prompts_per_step={options.prompts}",
            f"rollout.group_size={options.group_size}",
            "rollout.max_context=1024",
            f"train.steps={options.steps}",
            "train.lr=0",
            "checkpoint.every=0",
        ]
        program = f"from tools.benchmarks.staleness import train; train({workload!r})"
        environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
        subprocess.run(
            [sys.executable, "-c", program, *settings], env=environment, check=True, stdout=subprocess.DEVNULL
        )
        steps = read_steps(Path(folder))
    tokens = sum(step["rollout/response_tokens"] for step in steps) * options.prompts * options.group_size
    phases = {
        name: sum(step[f"time/{name}"] for step in steps) for name in ("step", "sync", "rollout", "train")
    }
    seconds = ", ".join(f"{name} {total:.1f} s" for name, total in phases.items())
    print(f"{workload}, staleness {staleness}: {tokens:.0f} tokens; {seconds}", file=sys.stderr, flush=True)
    return tokens / phases["step"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    parser.add_argument("--model", choices=list(MODELS), default="135M")
    parser.add_argument("--engine", choices=["local", "sglang"], default="local")
    parser.add_argument("--staleness", type=int, default=4)
    parser.add_argument("--prompts", type=int, default=4)
    parser.add_argument("--group-size", type=int, default=4)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=1, help="in each, both ways run once")
    options = parser.parse_args()
    print(f"| Workload | Tokens a second, synchronous | At staleness {options.staleness} | Ratio |")
    with tempfile.TemporaryDirectory() as scratch:
        model = write_model(Path(scratch, "model"), MODELS[options.model])
        for workload in options.workloads:
            ways = [0, options.staleness] * options.rounds
            speeds = [tokens_per_second(workload, model, staleness, options) for staleness in ways]
            synchronous, stale = median(speeds[::2]), median(speeds[1::2])
            print(f"| {workload} | {synchronous:.1f} | {stale:.1f} | {stale / synchronous:.2f} |", flush=True)


if __name__ == "__main__":
    main()
