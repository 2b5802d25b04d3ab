"""The time that the local engine takes for an episode of 200 turns, beside one of 20."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import Any

import megarl
from tools.benchmarks.models import QWEN3_06B, write_model
from tools.benchmarks.releases import RELEASE, ROOT, tree_of
from tools.benchmarks.workloads import read_steps

SHAPE = dict(
    QWEN3_06B,
    vocab_size=4096,
    hidden_size=256,
    intermediate_size=768,
    num_hidden_layers=4,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=64,
)


class Talk:
    """An environment that never ends an episode."""

    def reset(self, row: dict[str, Any], seed: int) -> str:
        return "Count upwards."

    def step(self, reply: str) -> megarl.Step:
        return megarl.Step("Go on, then.", reward=len(reply) % 2)


def episode_seconds(trainer: str, model: str, turns: int, steps: int, scratch: Path) -> float:
    """The median over the steps but the first."""
    with tempfile.TemporaryDirectory() as folder:
        settings = [
            f"model.path={model}",
            f"run.dir={folder}",
            "env.cls=tools.benchmarks.turns:Talk",
            f"env.max_turns={turns}",
            "algorithm.estimator=reinforce_pp",
            "rollout.engine=local",
            "rollout.prompts_per_step=1",
            "rollout.group_size=1",
            "rollout.max_new_tokens=4",
            f"train.steps={steps}",
            "train.lr=0",
            "checkpoint.every=0",
        ]
        command = [sys.executable, "-m", "megarl.recipes.stepwise", *settings]
        environment = os.environ | {"PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": ""}
        subprocess.run(
            command, cwd=tree_of(trainer, scratch), env=environment, check=True, stdout=subprocess.DEVNULL
        )
        logged = read_steps(Path(folder))
    assert all(step["rollout/turns"] == turns for step in logged)
    return median(step["time/rollout"] for step in logged[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="by default a random one of 4 layers and 4M parameters")
    parser.add_argument("--trainers", nargs="+", default=[RELEASE, "local"])
    options = parser.parse_args()
    print("| Trainer | Seconds for 20 turns | For 200 | Ratio |")
    with tempfile.TemporaryDirectory() as scratch:
        model = options.model or write_model(Path(scratch, "model"), SHAPE)
        for trainer in options.trainers:
            few = episode_seconds(trainer, model, 20, 4, Path(scratch))
            many = episode_seconds(trainer, model, 200, 2, Path(scratch))
            print(f"| {trainer} | {few:.2f} | {many:.2f} | {many / few:.1f} |", flush=True)


if __name__ == "__main__":
    main()
