"""Trains a recipe's demo, then shows answers from before and after: demo.py NAME [key=value ...]"""

import csv
import importlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import megarl
from megarl.recipes.agent import lost_property
from megarl.recipes.distill import sums
from megarl.recipes.grpo import next_number, shapes

RECIPES = Path(next_number.__file__).parents[1]
DATA = Path("runs/demo-data")
HELD_OUT = 20
HELD_OUT_PICTURES, PICTURES = 48, 240
SHOWN = 6
PICTURES_FILE = "demo_vision.yaml"


def write_prompts() -> None:
    rows = next_number.rows()
    games = [{"game": str(number)} for number in range(2 * HELD_OUT)]
    parts = {"eval": rows[:HELD_OUT], "train": rows[HELD_OUT:], "games": games}
    parts |= {
        "lost-eval": lost_property.rows(held_out=True),
        "lost-train": lost_property.rows(held_out=False),
    }
    shown = [{"prompt": row["prompt"], "completion": row["answer"]} for row in rows]
    parts |= {"sft-eval": shown[:HELD_OUT], "sft-train": shown[HELD_OUT:]}
    parts |= {"sums-eval": sums.rows()[:HELD_OUT], "sums-train": sums.rows()[HELD_OUT:]}
    write_files(parts)


def write_pairs() -> None:
    """Samples four replies to each question, and makes a pair of each."""
    for split in ("train", "eval"):
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, "-m", "megarl.recipes.grpo", str(RECIPES / "grpo/demo.yaml")]
            changes = [f"data.eval={DATA / split}.jsonl", "train.steps=0", "log.trajectories=jsonl"]
            subprocess.run([*command, *changes, f"run.dir={folder}"], check=True)
            (log,) = Path(folder).glob("trajectories/*.jsonl")
            write_files({f"pairs-{split}": next_number.pairs(list(map(json.loads, log.open())))})


def write_pictures() -> None:
    folder, held_out = DATA / "shapes", range(HELD_OUT_PICTURES)
    train = shapes.rows(folder, range(HELD_OUT_PICTURES, HELD_OUT_PICTURES + PICTURES))
    blank = shapes.rows(folder, held_out, blank=True)
    write_files({"shapes-train": train, "shapes-eval": shapes.rows(folder, held_out), "shapes-blank": blank})


def write_files(parts: dict[str, list[Any]]) -> None:
    DATA.mkdir(parents=True, exist_ok=True)
    for name, part in parts.items():
        (DATA / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in part))


def read_answers(path: Path) -> list[dict[str, str]]:
    with path.open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def show_losses(folder: Path) -> None:
    steps = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    first, *_, last = (step for step in steps if "eval/loss" in step)
    print(f"\nLoss on the held-out rows: {first['eval/loss']:.3f} before, {last['eval/loss']:.3f} after.")
    print(f"Accuracy on them: {last['eval/accuracy']:.2f}.\n" if "eval/accuracy" in last else "")


def show_answers(folder: Path, when_blank: float | None) -> None:
    evaluations = sorted((folder / "trajectories").glob("eval_*.csv"))
    before, after = read_answers(evaluations[0]), read_answers(evaluations[-1])
    print("\nOn held-out questions:")
    for pair in list(zip(before, after, strict=True))[:: max(1, len(after) // HELD_OUT)][:SHOWN]:
        print(f"\n  {pair[0]['prompt']}")
        for when, answer in zip(("before", "after"), pair, strict=True):
            print(f"    {when:<7}{float(answer['reward']):.2f}  {answer['response']!r}")
    first, last = (sum(float(answer["reward"]) for answer in each) / len(each) for each in (before, after))
    print(f"\nReward on the held-out questions: {first:.2f} before, {last:.2f} after.\n")
    if when_blank is not None:
        print(f"With the pictures blanked: {when_blank:.2f}. A guess scores {1 / len(shapes.COLOURS):.2f}.\n")
    print(f"  every answer         {folder / 'trajectories'}")


def reward_without_pictures(command: list[str], folder: Path) -> float:
    """Evaluates the exported model on the held-out questions, with white pictures in place of theirs."""
    with tempfile.TemporaryDirectory() as blind:
        changes = [f"model.path={folder / 'hf'}", f"data.eval={DATA / 'shapes-blank.jsonl'}", "train.steps=0"]
        subprocess.run([*command, *changes, "lora.rank=0", f"run.dir={blind}"], check=True)
        return float(json.loads(Path(blind, "metrics.jsonl").read_text())["eval/mean"])


def show_results(folder: Path, recipe: str, when_blank: float | None) -> None:
    if recipe in ("sft", "dpo", "reward_model"):
        show_losses(folder)
    else:
        show_answers(folder, when_blank)
    print(f"  the trained model    {folder / 'hf'}")
    print(f"  metrics              {folder / 'metrics.jsonl'}")
    tensorboard = os.path.relpath(Path(sys.executable).with_name("tensorboard"))
    print(f"  curves               {tensorboard} --logdir {folder / 'tensorboard'}")


def main() -> int:
    name, *overrides = sys.argv[1:]
    (write_pictures if name == "vision" else write_prompts)()
    if name in ("dpo", "rlhf"):
        write_pairs()
    if name == "rlhf":
        return train("reward_model", "demo.yaml", []) or train("grpo", "demo_rlhf.yaml", overrides)
    return (
        train("grpo", PICTURES_FILE, overrides) if name == "vision" else train(name, "demo.yaml", overrides)
    )


def train(recipe: str, file: str, overrides: list[str]) -> int:
    """Returns the exit status."""
    has_pictures = file == PICTURES_FILE
    arguments = [str(RECIPES / recipe / file), *overrides]
    command = [sys.executable, "-m", f"megarl.recipes.{recipe}", *arguments]
    signal.signal(signal.SIGINT, lambda *unused: None)  # the recipe gets it too, and saves before it ends
    status = subprocess.call(command)
    if status == 0:
        defaults = getattr(importlib.import_module(f"megarl.recipes.{recipe}.__main__"), "DEFAULTS", [])
        folder = Path(megarl.load_config([*defaults, *arguments]).run.dir)
        if (folder / "status").read_text().strip() == "finished":
            show_results(folder, recipe, reward_without_pictures(command, folder) if has_pictures else None)
    return status


if __name__ == "__main__":
    sys.exit(main())
