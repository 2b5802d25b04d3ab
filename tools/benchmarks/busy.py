"""A step beside processes that keep every core busy, by how OpenMP's threads wait. And a step alone.

Each way has a process of its own, since OpenMP reads its settings once. They take steps in turn.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tools.benchmarks.workloads import settings, write_rows

BASELINE, TORCH_FIRST = "one thread", "megarl, with torch imported first"
WAYS = {
    BASELINE: {"OMP_NUM_THREADS": "1"},
    "megarl": {},
    TORCH_FIRST: {},
    "libgomp's default": {"GOMP_SPINCOUNT": "300000"},
}
_CHOSEN_BY_WAY = ("OMP_NUM_THREADS", "OMP_WAIT_POLICY", "GOMP_SPINCOUNT")
_ANSWER = "seconds: "


def take_steps(folder: Path, torch_first: bool) -> None:
    """A GRPO step on one prompt of the `short` workload, for each line of input."""
    if torch_first:
        import torch  # noqa: F401
    import megarl

    rows = write_rows("short", folder.with_suffix(".jsonl"))
    config = megarl.load_config([*settings("short", rows, folder, steps=1000), "rollout.prompts_per_step=1"])
    algorithm = megarl.Algorithm(config)
    with megarl.Run(config) as run:
        actor = megarl.Actor(run.source, run.config.model, run.config.train, run.mesh)
        rollouts = megarl.open_rollouts(run, algorithm, actor)
        for step in run.steps(rollouts, actor=actor):
            if not sys.stdin.readline():
                break
            began = time.perf_counter()
            with rollouts.collect(step) as rollout:
                experience = algorithm.observe(actor.prepare(rollout, algorithm), actor, None)
                actor.learn(
                    experience.batch, algorithm.policy_objective(experience, algorithm.advantages(experience))
                )
            print(f"{_ANSWER}{time.perf_counter() - began}", flush=True)


@contextmanager
def trainer(folder: Path, variables: dict[str, str], torch_first: bool) -> Iterator["subprocess.Popen[str]"]:
    inherited = {name: value for name, value in os.environ.items() if name not in _CHOSEN_BY_WAY}
    command = [sys.executable, "-m", "tools.benchmarks.busy", f"--inside={folder}"]
    with subprocess.Popen(
        command + ["--torch-first"] * torch_first,
        env=inherited | variables | {"HF_HUB_DISABLE_PROGRESS_BARS": "1"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        yield process
        process.communicate()  # the end of its input ends its run


def time_step(process: "subprocess.Popen[str]") -> float:
    assert process.stdin and process.stdout
    print(file=process.stdin, flush=True)
    for line in process.stdout:
        if line.startswith(_ANSWER):
            return float(line.removeprefix(_ANSWER))
    sys.exit("a trainer has failed")


@contextmanager
def busy_processes(count: int) -> Iterator[None]:
    processes = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(count)]
    try:
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait()


def compare(ways: dict[str, dict[str, str]], loads: list[int], steps: int, scratch: Path) -> None:
    with ExitStack() as stack:
        trainers = {
            name: stack.enter_context(trainer(scratch / str(number), variables, name == TORCH_FIRST))
            for number, (name, variables) in enumerate(ways.items())
        }
        for process in trainers.values():
            time_step(process)  # warms up
        print("| Busy processes | Threads wait as under | Seconds a step | To one thread |")
        for load in loads:
            with busy_processes(load):
                rounds = [{name: time_step(each) for name, each in trainers.items()} for _ in range(steps)]
            seconds = {name: statistics.median(each[name] for each in rounds) for name in trainers}
            for name, own in seconds.items():
                print(f"| {load} | {name} | {own:.2f} | {own / seconds[BASELINE]:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    cores = len(os.sched_getaffinity(0))
    parser.add_argument("--busy", type=int, nargs="+", default=[0, cores], help="counts of busy processes")
    parser.add_argument("--steps", type=int, default=2, help="timed for each way and count")
    parser.add_argument("--spin", nargs="+", default=[], help="values of GOMP_SPINCOUNT to compare instead")
    parser.add_argument("--inside", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--torch-first", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.inside:
        take_steps(options.inside, options.torch_first)
        return
    spins = {f"GOMP_SPINCOUNT={count}": {"GOMP_SPINCOUNT": count} for count in options.spin}
    ways = {BASELINE: WAYS[BASELINE], **spins} if spins else WAYS
    with tempfile.TemporaryDirectory() as scratch:
        compare(ways, options.busy, options.steps, Path(scratch))


if __name__ == "__main__":
    main()
