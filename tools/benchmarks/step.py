"""Seconds a step and peak memory on a workload, beside TRL."""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean

import psutil

from tools.benchmarks.workloads import WORKLOADS, read_steps, settings, write_rows

# With the matrix library that TRL gets, which leaves only the difference in work.
WITH_MKL = """
import runpy, torch
torch.backends.mkldnn.enabled = False
runpy.run_module("megarl.recipes.grpo", run_name="__main__")
"""


def peak_gib(command: list[str]) -> float:
    """Runs it, and returns the most that it and its children had resident, sampled 10 times a second."""
    with tempfile.TemporaryFile("w+") as log:
        environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
        process, peak = psutil.Popen(command, stdout=log, stderr=subprocess.STDOUT, env=environment), 0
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--steps", type=int, default=5, help="the first is not counted")
    parser.add_argument(
        "--trainers", nargs="+", default=["trl", "local", "local-mkl", "sglang"], help="the first is the base"
    )
    parser.add_argument("--trl-python", default=".venv-trl/bin/python")
    parser.add_argument("--gsm8k", type=Path, help="GSM8K's test.jsonl")
    options = parser.parse_args()
    if options.workload == "gsm8k" and not options.gsm8k:
        parser.error("this workload needs --gsm8k")
    print("| Trainer | Seconds a step | Speed-up | Tokens a reply | Peak GiB |")
    base = 0.0
    with tempfile.TemporaryDirectory() as scratch:
        rows = write_rows(options.workload, Path(scratch, "rows.jsonl"), options.gsm8k)
        for trainer in options.trainers:
            folder = Path(scratch, trainer)
            if trainer == "trl":
                command = [options.trl_python, "-m", "tools.benchmarks.trl_peer"]
                command += map(str, (options.workload, rows, folder, options.steps))
            else:
                engine, _, mkl = trainer.partition("-")
                command = [sys.executable, *(["-c", WITH_MKL] if mkl else ["-m", "megarl.recipes.grpo"])]
                command.append(f"rollout.engine={engine}")
                command += settings(options.workload, rows, folder, options.steps)
            memory, steps = peak_gib(command), read_steps(folder)[1:]
            seconds, length = (
                fmean(s[key] for s in steps) for key in ("time/step", "rollout/response_tokens")
            )
            base = base or seconds
            print(
                f"| {trainer} | {seconds:.2f} | {base / seconds:.1f} | {length:.1f} | {memory:.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
