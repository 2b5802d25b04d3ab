"""The time of a GRPO step on GSM8K with `algorithm.loss=centered`, beside the default loss."""

import argparse
import sys
import tempfile
from pathlib import Path

from tools.benchmarks.step import peak_gib
from tools.benchmarks.workloads import read_steps, settings, write_rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path, help="a JSONL file with a `question` in each row")
    parser.add_argument("--steps", type=int, default=3, help="in a run; the first is not counted")
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    seconds: dict[str, list[float]] = {"clipped": [], "centered": []}
    for loss in [*seconds] * options.rounds:
        with tempfile.TemporaryDirectory() as scratch:
            rows, folder = (
                write_rows("gsm8k", Path(scratch, "rows.jsonl"), options.gsm8k),
                Path(scratch, "run"),
            )
            arguments = [*settings("gsm8k", rows, folder, options.steps), f"algorithm.loss={loss}"]
            frozen = "train.lr=1e-12"  # so that both losses get the same replies
            peak_gib([sys.executable, "-m", "megarl.recipes.grpo", *arguments, frozen], Path.cwd())
            seconds[loss].append(
                sum(step["time/step"] for step in read_steps(folder)[1:]) / (options.steps - 1)
            )
        print(f"{loss}: {seconds[loss][-1]:.2f} s a step", flush=True)
    print(f"centered over clipped: {min(seconds['centered']) / min(seconds['clipped']):.3f}")


if __name__ == "__main__":
    main()
