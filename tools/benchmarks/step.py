"""Seconds a step and peak memory on a workload, beside TRL and the last release."""

import argparse
import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean, median

import psutil

from tools.benchmarks.releases import RELEASE, RELEASES, tree_of
from tools.benchmarks.workloads import WORKLOADS, read_steps, settings, write_rows

# Without oneDNN, which TRL does not get either.
WITH_MKL = """
import runpy, torch
torch.backends.mkldnn.enabled = False
runpy.run_module("megarl.recipes.grpo", run_name="__main__")
"""
TRAINERS = {
    **{release: ["rollout.engine=local"] for release in RELEASES},
    "local": ["rollout.engine=local"],
    "local-mkl": ["rollout.engine=local"],
    "local-bf16": ["rollout.engine=local", "rollout.dtype=bfloat16"],
    "sglang": ["rollout.engine=sglang"],
}


def peak_gib(command: list[str], folder: Path) -> float:
    """Runs it, and returns the most that it and its children had resident, sampled 10 times a second."""
    with tempfile.TemporaryFile("w+") as log:
        environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
        process = psutil.Popen(command, cwd=folder, stdout=log, stderr=subprocess.STDOUT, env=environment)
        peak = 0
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                peak = max(
                    peak, sum(p.memory_info().rss for p in [process, *process.children(recursive=True)])
                )
            time.sleep(0.1)
        if process.returncode:
            log.seek(0)
            sys.exit(log.read())
    return peak / 2**30


def command_for(trainer: str, rows: Path, folder: Path, options: argparse.Namespace) -> list[str]:
    if trainer == "trl":
        model = WORKLOADS[options.workload].model
        arguments = options.workload, rows, folder, options.trl_steps, model, options.lora
        return [os.path.abspath(options.trl_python), "-m", "tools.benchmarks.trl_peer", *map(str, arguments)]
    ours = settings(options.workload, rows, folder, options.steps)
    ours += [f"lora.rank={options.lora}"] if options.lora else []
    program = ["-c", WITH_MKL] if trainer == "local-mkl" else ["-m", "megarl.recipes.grpo"]
    return [sys.executable, *program, *ours, *TRAINERS[trainer]]


def order_of_runs(trainers: list[str], rounds: int) -> list[str]:
    """Every second round is reversed, so that a drift in the machine's speed favours no trainer.

    TRL runs once, last, as it is several times as slow as the others.
    """
    ours = [trainer for trainer in trainers if trainer != "trl"]
    runs = [trainer for number in range(rounds) for trainer in ours[:: -1 if number % 2 else 1]]
    return [*runs, "trl"] if "trl" in trainers else runs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=["short", "gsm8k", "shapes"])
    parser.add_argument("--steps", type=int, default=5, help="in a run; the first is not counted")
    parser.add_argument("--rounds", type=int, default=2, help="in each, every trainer but TRL runs once")
    parser.add_argument("--trl-steps", type=int, default=2, help="in its one run; the first is not counted")
    parser.add_argument(
        "--trainers", nargs="+", choices=["trl", *TRAINERS], default=["trl", RELEASE, "local"]
    )
    parser.add_argument("--trl-python", default=".venv-trl/bin/python")
    parser.add_argument("--lora", type=int, default=0, metavar="RANK", help="which commit 2cbe135 lacks")
    parser.add_argument("--gsm8k", type=Path, help="GSM8K's test.jsonl")
    options = parser.parse_args()
    if options.workload == "shapes":  # the releases take no images
        options.trainers = [trainer for trainer in options.trainers if trainer not in RELEASES]
    if options.workload == "gsm8k" and not options.gsm8k:
        parser.error("this workload needs --gsm8k")
    if min(options.steps, options.trl_steps) < 2 or options.rounds < 1:
        parser.error("a comparison needs a round, and a run needs two steps, as its first is not counted")
    if "trl" in options.trainers and not Path(options.trl_python).exists():
        parser.error(
            f"{options.trl_python} does not exist; give --trl-python, or leave trl out of --trainers"
        )
    steps: dict[str, list[dict[str, float]]] = {trainer: [] for trainer in options.trainers}
    memory = dict.fromkeys(options.trainers, 0.0)
    with tempfile.TemporaryDirectory() as scratch:
        rows = write_rows(options.workload, Path(scratch, "rows.jsonl"), options.gsm8k)
        for number, trainer in enumerate(order_of_runs(options.trainers, options.rounds)):
            folder = Path(scratch, str(number))
            peak = peak_gib(command_for(trainer, rows, folder, options), tree_of(trainer, Path(scratch)))
            timed, memory[trainer] = read_steps(folder)[1:], max(memory[trainer], peak)
            steps[trainer] += timed
            print(trainer, *(f"{step['time/step']:.2f}" for step in timed), file=sys.stderr, flush=True)
            shutil.rmtree(folder)
    seconds = {trainer: median(step["time/step"] for step in each) for trainer, each in steps.items()}
    bases = [trainer for trainer in ("trl", *RELEASES) if trainer in seconds]
    print(
        "| Trainer | Seconds a step | Range | Of which rollout |",
        *(f"Over {base} |" for base in bases),
        "Tokens a reply | Peak GiB |",
    )
    for trainer, own in seconds.items():
        ratios = (f"{seconds[base] / own:.2f} |" for base in bases)
        length = fmean(step["rollout/response_tokens"] for step in steps[trainer])
        times = [step["time/step"] for step in steps[trainer]]
        rollout = "" if trainer == "trl" else f"{median(step['time/rollout'] for step in steps[trainer]):.2f}"
        timing = f"{own:.2f} | {min(times):.1f} to {max(times):.1f} | {rollout}"
        print(f"| {trainer} | {timing} |", *ratios, f"{length:.1f} | {memory[trainer]:.2f} |")


if __name__ == "__main__":
    main()
