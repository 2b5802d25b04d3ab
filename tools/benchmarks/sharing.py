"""An update with prefixes shared and without, and the time to plan a large step."""

import argparse
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

import megarl
from megarl.batching.plan import PlanLimits, plan_updates
from megarl.columns import REWARDS, ROLLOUT_LOGPROBS
from megarl.distributed.layout import Layout
from megarl.distributed.ranks import Mesh
from megarl.distributed.startup import open_mesh
from megarl.estimates.memory import MemoryModel
from megarl.rollout.store import SampleFiles
from megarl.samples import IGNORED, Integers, Sample, SampleIndex, SampleInfo
from megarl.trainer.inputs import open_source
from megarl.trainer.resolve import resolve
from tools.benchmarks.workloads import MODEL


def sample(episode: int, turn: int, prompt: Integers, reply: Integers, reward: float) -> Sample:
    labels = np.r_[np.full(len(prompt) - 1, IGNORED), reply]
    rewards = REWARDS.zeros(len(reply))
    rewards[-1] = reward
    columns = {ROLLOUT_LOGPROBS: ROLLOUT_LOGPROBS.zeros(len(reply)), REWARDS: rewards}
    return Sample(0, episode, turn, np.r_[prompt, reply[:-1]], labels, columns)


def one_prompt(prompt: int = 1024, replies: int = 8, reply: int = 128) -> list[Sample]:
    tokens = np.random.default_rng(0).integers(3, 100, prompt + replies * reply)
    return [
        sample(n, 0, tokens[:prompt], own, n % 2) for n, own in enumerate(np.split(tokens[prompt:], replies))
    ]


def rewritten_history(opening: int = 256, turns: int = 10) -> list[Sample]:
    """Each reply is 32 tokens of reasoning, which later turns do not see, and 16 of answer."""
    draw = np.random.default_rng(0)
    history, samples = draw.integers(3, 100, opening), []
    for turn in range(turns):
        reply = draw.integers(3, 100, 48)
        samples.append(sample(0, turn, history, reply, turn % 2))
        history = np.r_[history, reply[32:], draw.integers(3, 100, 48)]
    return samples


@dataclass(frozen=True)
class Measured:
    metrics: dict[str, float]
    seconds: float  # of packing, forward and backward
    gradient: torch.Tensor


class Bench:
    """An actor whose updates only compute the gradient."""

    def __init__(self, model: str, mesh: Mesh, *changes: str) -> None:
        settings = [f"model.path={model}", "env.cls=none", "rollout.engine=local", "rollout.max_new_tokens=1"]
        # The samples' logprobs are made up, so they must not weigh the tokens.
        settings += ["algorithm.estimator=reinforce_pp", "algorithm.importance=none"]
        config = megarl.load_config([*settings, *changes])
        source = open_source(config)
        self._config = config = resolve(config, source, 1, mesh.device.type == "cuda")
        self.actor = megarl.Actor(source, config.model, config.train, mesh)

    def update(self, samples: Sequence[Sample], share: bool, keep_gradient: bool = True) -> Measured:
        self._config.train.share_prefixes = share
        actor, algorithm = self.actor, megarl.Algorithm(self._config)
        with tempfile.TemporaryDirectory() as folder, patch.object(actor.optimizer, "step", lambda: 0.0):
            files = SampleFiles(Path(folder))
            rollout = files.rollout(files.write("", [samples])[0], temperature=1.0)
            began = time.perf_counter()
            experience = algorithm.observe(actor.prepare(rollout, algorithm), actor, None)
            metrics = actor.learn(
                experience.batch, algorithm.policy_objective(experience, algorithm.advantages(experience))
            )
            seconds = time.perf_counter() - began  # reading the metrics has waited for the device
        kept = [p.main_grad.flatten() for p in actor.parameters.values()] if keep_gradient else []
        return Measured(metrics, seconds, torch.cat(kept) if kept else torch.empty(0))

    def step(self) -> None:
        """An optimizer step on a gradient of zero, after which Adam has all its memory."""
        self.actor.optimizer.zero_gradients()
        self.actor.optimizer.step()

    def estimate(self, longest: int) -> tuple[float, float]:
        """The bytes that `megarl check` expects in training, less its margin; and the activations."""
        mesh, config = self.actor.mesh, self._config
        gpu = torch.cuda.mem_get_info()[1] if mesh.device.type == "cuda" else None
        without_engine = replace(config, rollout=replace(config.rollout, replay="anything"))
        memory = MemoryModel(self.actor.source.architecture, without_engine, gpu, longest, critic=False)
        estimate = memory.estimate(mesh.layout)
        return estimate.training - memory.margin, estimate.trainer.activations


def relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    return float((actual - expected).norm() / expected.norm())


def time_plan(samples: int = 100_000) -> None:
    lengths = np.random.default_rng(0).integers(600, 4000, samples).tolist()
    infos = [SampleInfo(n // 8, n, size, 512 * bool(n % 8), 1, 0.0, "", 0) for n, size in enumerate(lengths)]
    for dp in (1, 64, 512):
        began = time.perf_counter()
        plan_updates(SampleIndex(infos), PlanLimits(dp, 32_768), 0)
        print(f"{samples:,} samples at DP {dp} are planned in {time.perf_counter() - began:.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    model = parser.parse_args().model
    time_plan()
    print("| Batch | Tokens computed, off / on | Ratio | Seconds, off / on | Ratio | Gradient difference |")
    with open_mesh(Layout()) as mesh:
        bench = Bench(model, mesh, "train.micro_batch_tokens=2560")
        for name, samples in {"one prompt": one_prompt(), "ten turns": rewritten_history()}.items():
            bench.update(samples, True)  # warms up
            off, on = bench.update(samples, False), bench.update(samples, True)
            flat, shared = off.metrics["tokens/computed"], on.metrics["tokens/computed"]
            print(
                f"| {name} | {flat} / {shared} | {flat / shared:.2f} | {off.seconds:.1f} / {on.seconds:.1f} "
                f"| {off.seconds / on.seconds:.2f} | {relative_error(on.gradient, off.gradient):.1e} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
