"""Where a step's time goes, how it grows with the batch and the replies, and whether memory does."""

import argparse
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, redirect_stdout
from io import StringIO
from pathlib import Path
from typing import Any
from unittest.mock import patch

import psutil

import megarl
from megarl.engines.local.engine import LocalEngine
from megarl.models.pretrained import Pretrained
from megarl.recipes.grpo.__main__ import train
from megarl.workers.model import ShardedModel
from megarl.workers.optimizer import Optimizer
from tools.benchmarks.workloads import read_steps, settings, write_rows

PHASES: dict[str, list[tuple[type, str]]] = {
    "generation": [(LocalEngine, "_run")],
    "passes": [(ShardedModel, "_run")],
    "optimizer": [(Optimizer, "step"), (Optimizer, "zero_gradients")],
}
# Ten times the prompts or the tokens, with replies that always run to their limit.
CASES = {
    "base": ["rollout.prompts_per_step=2"],
    "10x prompts": ["rollout.prompts_per_step=20"],
    "10x tokens": ["rollout.prompts_per_step=2", "rollout.max_new_tokens=80"],
}


class Watch:
    """Times phases and whole steps, logging included, and notes the resident memory after each."""

    def __init__(self) -> None:
        self.steps: list[dict[str, float]] = []
        self._now: dict[str, float] = defaultdict(float)

    def run(self, steps: int, changes: list[str]) -> list[dict[str, float]]:
        with ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            stack.enter_context(redirect_stdout(StringIO()))
            for phase, places in PHASES.items():
                for owner, name in places:
                    stack.enter_context(patch.object(owner, name, self._timed(phase, getattr(owner, name))))
            stack.enter_context(patch.object(megarl.Run, "steps", self._counted(megarl.Run.steps)))
            rows = write_rows("short", folder / "rows.jsonl")
            train(
                megarl.load_config(
                    [*settings("short", rows, folder / "run", steps), "rollout.engine=local", *changes]
                )
            )
            return [
                logged | own for logged, own in zip(read_steps(folder / "run"), self.steps, strict=False)
            ][1:]

    def _timed(self, phase: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def plain(*args: Any, **kwargs: Any) -> Any:
            began = time.perf_counter()
            result = function(*args, **kwargs)
            self._now[phase] += time.perf_counter() - began
            return result

        async def awaited(*args: Any) -> None:
            began = time.perf_counter()
            await function(*args)
            self._now[phase] += time.perf_counter() - began

        return awaited if phase == "generation" else plain

    def _counted(self, steps: Callable[..., Any]) -> Callable[..., Any]:
        def counted(*args: Any, **kwargs: Any) -> Any:
            began = None
            for step in steps(*args, **kwargs):
                if began:
                    memory = psutil.Process().memory_info().rss / 2**30
                    self.steps.append({**self._now, "whole": time.perf_counter() - began, "resident": memory})
                self._now.clear()
                began = time.perf_counter()
                yield step

        return counted


def mean(steps: list[dict[str, float]], key: str) -> float:
    return sum(step[key] for step in steps) / len(steps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100, help="for `phases`, which also watches the memory")
    parser.add_argument("part", choices=("phases", "growth"))
    options = parser.parse_args()
    if options.part == "phases":
        show_phases(options.steps)
    else:
        show_growth()


def show_phases(count: int) -> None:
    steps = Watch().run(count + 1, [])
    shares = {phase: mean(steps, phase) / mean(steps, "whole") for phase in PHASES}
    print(
        ", ".join(
            f"{phase} {share:.1%}" for phase, share in (shares | {"rest": 1 - sum(shares.values())}).items()
        )
    )
    fifth = max(1, len(steps) // 5)
    parts = [steps[start : start + fifth] for start in range(0, len(steps), fifth)]
    print(
        f"Most GiB resident in each {fifth} steps:",
        *(f"{max(s['resident'] for s in part):.2f}" for part in parts),
    )


def show_growth() -> None:
    print("| Case | Seconds a step | Over the base | Tokens computed | Over the base |")
    results = {}
    with patch.object(Pretrained, "stop_ids", frozenset()):
        for name, changes in CASES.items():
            steps = Watch().run(3, changes)
            seconds, tokens = results[name] = mean(steps, "whole"), mean(steps, "tokens/computed")
            print(
                f"| {name} | {seconds:.2f} | {seconds / results['base'][0]:.1f} "
                f"| {tokens:.0f} | {tokens / results['base'][1]:.1f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
