"""Tokens a second in supervised training, beside TRL's `SFTTrainer` with packing."""

import argparse
import json
import random
import sys
import tempfile
from pathlib import Path

from tools.benchmarks.step import peak_gib
from tools.benchmarks.workloads import MODEL, read_steps

WORDS = ["the", "tool", "found", "seven", "files", "in", "a", "folder", "and", "wrote", "their", "names"]
ROWS_PER_STEP, PACK_TOKENS = 8, 1024
SHARED = 512


def write_chats(path: Path, count: int, shares: bool) -> int:
    """Each word is a token. Returns roughly a row's tokens."""
    draw = random.Random(0)

    def message(role: str, words: int) -> dict[str, str]:
        return {"role": role, "content": " ".join(draw.choices(WORDS, k=words))}

    system = message("system", SHARED)
    chats = [
        [
            system if shares else message("system", 64),
            message("user", draw.randint(32, 96)),
            message("assistant", draw.randint(32, 96)),
        ]
        for _ in range(count)
    ]
    path.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    return (SHARED if shares else 64) + 144


def train_with_trl(rows: str, folder: str, steps: str, packs: str) -> None:
    import datasets
    import trl

    from tools.benchmarks.trl_peer import Recorder, common_options

    options = trl.SFTConfig(
        packing=True,
        max_length=PACK_TOKENS,
        assistant_only_loss=True,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=int(packs),
        **common_options(folder, int(steps), 2e-5),
    )
    chats = datasets.Dataset.from_list([json.loads(line) for line in Path(rows).read_text().splitlines()])
    trl.SFTTrainer(
        MODEL, options, train_dataset=chats, callbacks=[Recorder(Path(folder, "metrics.jsonl"))]
    ).train()


def tokens_per_second(command: list[str], folder: Path) -> float:
    peak_gib(command, Path.cwd())
    timed = read_steps(folder)[1:]
    return sum(step["tokens/total"] for step in timed) / sum(step["time/step"] for step in timed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3, help="in a run; the first is not counted")
    parser.add_argument("--trl-python", default=".venv-trl/bin/python")
    options = parser.parse_args()
    steps = options.steps
    print("| Rows | TRL's tokens a second | Ours | Ratio |")
    for label, shares in (
        (f"With one system prompt of {SHARED} tokens", True),
        ("With nothing shared", False),
    ):
        with tempfile.TemporaryDirectory() as scratch:
            rows, ours, theirs = (Path(scratch, name) for name in ("rows.jsonl", "ours", "theirs"))
            tokens = write_chats(rows, 2 * steps * ROWS_PER_STEP, shares)
            packs = -(-ROWS_PER_STEP // (PACK_TOKENS // tokens))  # that hold a step's rows
            peer = "import sys, tools.benchmarks.supervised as own; own.train_with_trl(*sys.argv[1:])"
            trl_speed = tokens_per_second(
                [options.trl_python, "-c", peer, *map(str, (rows, theirs, steps, packs))], theirs
            )
            settings = [
                f"model.path={MODEL}",
                f"data.train={rows}",
                f"run.dir={ours}",
                f"train.steps={steps}",
            ]
            settings += [f"sft.rows_per_step={ROWS_PER_STEP}", "checkpoint.every=0"]
            speed = tokens_per_second([sys.executable, "-m", "megarl.recipes.sft", *settings], ours)
        print(f"| {label} | {trl_speed:.0f} | {speed:.0f} | {speed / trl_speed:.2f} |", flush=True)


if __name__ == "__main__":
    main()
