"""The time of a step of DPO and of reward-model training, beside TRL's trainers."""

import argparse
import json
import random
import sys
import tempfile
from pathlib import Path
from statistics import fmean

from tools.benchmarks.step import peak_gib
from tools.benchmarks.supervised import WORDS
from tools.benchmarks.workloads import MODEL, read_steps

PAIRS_PER_STEP, PROMPT_WORDS = 4, 482  # the chat template makes that 512 tokens
TRAINERS = {"dpo": "DPO", "reward_model": "Reward"}


def write_pairs(path: Path, count: int) -> None:
    draw = random.Random(0)

    def said(role: str, words: int) -> list[dict[str, str]]:
        return [{"role": role, "content": " ".join(draw.choices(WORDS, k=words))}]

    with path.open("w") as file:
        for _ in range(count):
            replies = {side: said("assistant", draw.randint(32, 96)) for side in ("chosen", "rejected")}
            print(json.dumps({"prompt": said("user", PROMPT_WORDS), **replies}), file=file)


def train_with_trl(recipe: str, rows: str, folder: str, steps: str) -> None:
    import datasets
    import trl

    from tools.benchmarks.trl_peer import Recorder, common_options

    sizes = dict(per_device_train_batch_size=1, gradient_accumulation_steps=PAIRS_PER_STEP)  # least padding
    options = getattr(trl, f"{TRAINERS[recipe]}Config")(**sizes, **common_options(folder, int(steps), 1e-6))
    pairs = datasets.Dataset.from_list([json.loads(line) for line in Path(rows).read_text().splitlines()])
    recorder, trainer = Recorder(Path(folder, "metrics.jsonl")), getattr(trl, f"{TRAINERS[recipe]}Trainer")
    trainer(model=MODEL, args=options, train_dataset=pairs, callbacks=[recorder]).train()


def seconds_a_step(command: list[str], folder: Path) -> float:
    peak_gib(command, Path.cwd())
    return fmean(step["time/step"] for step in read_steps(folder)[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3, help="in a run; the first is not counted")
    parser.add_argument("--trl-python", default=".venv-trl/bin/python")
    options = parser.parse_args()
    print("| Recipe | TRL's seconds a step | Ours | Ratio |")
    for recipe in TRAINERS:
        with tempfile.TemporaryDirectory() as scratch:
            rows, ours, theirs = (Path(scratch, name) for name in ("rows.jsonl", "ours", "theirs"))
            write_pairs(rows, options.steps * PAIRS_PER_STEP)
            peer = "import sys, tools.benchmarks.preferences as own; own.train_with_trl(*sys.argv[1:])"
            arguments = map(str, (recipe, rows, theirs, options.steps))
            slower = seconds_a_step([options.trl_python, "-c", peer, *arguments], theirs)
            settings = [f"model.path={MODEL}", f"data.train={rows}", f"run.dir={ours}", "checkpoint.every=0"]
            settings += [f"train.steps={options.steps}", f"preference.pairs_per_step={PAIRS_PER_STEP}"]
            seconds = seconds_a_step([sys.executable, "-m", f"megarl.recipes.{recipe}", *settings], ours)
        print(f"| {recipe} | {slower:.1f} | {seconds:.1f} | {slower / seconds:.2f} |", flush=True)


if __name__ == "__main__":
    main()
