"""What LoRA saves: the trainer's memory with a KL term, the bytes of a sync, and a checkpoint's."""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest.mock import patch

import megarl
from megarl.models.placement import Placement
from megarl.resharding.transfer import ShardedWeights
from tools.benchmarks.workloads import settings, write_rows


def measure(folder: Path, rank: int) -> dict[str, int]:
    """Bytes, after two steps."""
    rows = write_rows("short", folder.with_suffix(".jsonl"))
    more = ["algorithm.kl_coef=0.1", "rollout.prompts_per_step=1", f"lora.rank={rank}"]
    saving = ["checkpoint.every=2", "train.lr=1e-4"] if rank else []
    config = megarl.load_config([*settings("short", rows, folder, steps=2), *more, *saving])
    algorithm, stream = megarl.Algorithm(config), ShardedWeights.stream
    streamed: list[int] = []

    def counting(weights: ShardedWeights, target: Placement, into: Any) -> Iterator[Any]:
        streamed.append(sum(shard.size for shard in target.shards(0)) * weights.dtype.itemsize)
        return stream(weights, target, into)

    with megarl.Run(config) as run, patch.object(ShardedWeights, "stream", counting):
        actor = megarl.Actor(run.source, run.config.model, run.config.train, run.mesh)
        reference = megarl.Policy(run.source, run.config.model, run.mesh)
        rollouts = megarl.open_rollouts(run, algorithm, actor, reference)
        for step in run.steps(rollouts, actor=actor):
            streamed.clear()
            with rollouts.collect(step) as rollout:
                experience = algorithm.observe(actor.prepare(rollout), actor, reference)
                actor.learn(
                    experience.batch, algorithm.policy_objective(experience, algorithm.advantages(experience))
                )
        sizes = {
            "held": sum(memory.resident_bytes for memory in (*actor.memories, *reference.memories)),
            "synced": sum(streamed),
            "saved": sum(path.stat().st_size for path in folder.glob("checkpoints/*/tensors/*.distcp")),
            "adapter": 4 * run.source.adapter.size if run.source.adapter else 0,
        }
    return sizes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rank", type=int, default=16)
    with tempfile.TemporaryDirectory() as scratch:
        full, adapted = (
            measure(Path(scratch, f"rank-{rank}"), rank) for rank in (0, parser.parse_args().rank)
        )
    print("| Measure | MiB | Beside | MiB | Ratio |")
    for label, own, other, theirs in (
        ("Weights, gradients and optimizer state", adapted["held"], "Full training", full["held"]),
        ("A sync", adapted["synced"], "The adapter", adapted["adapter"]),
        ("A checkpoint's tensors", adapted["saved"], "The adapter and its moments", 3 * adapted["adapter"]),
    ):
        print(f"| {label} | {own / 2**20:,.1f} | {other} | {theirs / 2**20:,.1f} | {own / theirs:.3f} |")


if __name__ == "__main__":
    main()
