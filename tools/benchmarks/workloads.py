"""What megarl and its peer are both timed on: fp32, temperature 1, no KL term, one update a rollout."""

import json
import random
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_EDGE = {"longest_edge": 256}
IMAGE_SETTINGS = {"do_image_splitting": False, "size": _EDGE, "max_image_size": _EDGE}


@dataclass(frozen=True)
class Workload:
    prompts: int
    group_size: int
    max_new_tokens: int
    lr: float
    model: str = MODEL


WORKLOADS = {
    "short": Workload(4, 8, 8, 2e-5),
    "gsm8k": Workload(2, 8, 128, 1e-6),
    "shapes": Workload(6, 8, 4, 1e-5, "HuggingFaceTB/SmolVLM-256M-Instruct"),  # the vision demo's step
    "synthetic": Workload(8, 8, 256, 1e-6),  # for a GPU and random weights, on the rows of `short`
}


def write_rows(name: str, path: Path, gsm8k: Path | None = None) -> Path:
    """`gsm8k` is a JSONL file with a `question` in each row, such as that set's test.jsonl."""
    if name == "shapes":
        from megarl.recipes.grpo import shapes  # TRL's environment, which lacks megarl, imports this module

        drawn = shapes.rows(path.parent / "pictures", range(64))
        asked = [(row["prompt"], "") for row in drawn]
    elif name != "gsm8k":
        draw = random.Random(0)
        pairs = [draw.sample(range(10, 100), 2) for _ in range(512)]
        asked = [
            (f"Which is larger, {a} or {b}? Reply with only the number.", str(max(a, b))) for a, b in pairs
        ]
    else:
        assert gsm8k
        asked = [
            (json.loads(line)["question"], "") for line in gsm8k.read_text(encoding="utf-8").splitlines()
        ]
    rows = [{"prompt": [{"role": "user", "content": text}], "expected": answer} for text, answer in asked]
    if name == "shapes":
        rows = [row | {"image": each["image"]} for row, each in zip(rows, drawn, strict=True)]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def reward(response: str, row: dict[str, Any]) -> float:
    """With nothing expected it is a coin toss, so that nearly every group has a gradient."""
    if not row["expected"]:
        return float(len(response) % 2)
    number = re.search(r"\d+", response)
    return float(number is not None and number[0] == row["expected"])


def settings(name: str, rows: Path, folder: Path, steps: int) -> list[str]:
    """The workload as megarl's arguments."""
    work = WORKLOADS[name]
    return [
        f"run.dir={folder}",
        f"model.path={work.model}",
        *([f"data.image_kwargs={json.dumps(IMAGE_SETTINGS)}"] if name == "shapes" else []),
        "model.dtype=float32",
        f"data.train={rows}",
        "data.shuffle=false",
        f"reward.fn={__file__}:reward",
        f"rollout.prompts_per_step={work.prompts}",
        f"rollout.group_size={work.group_size}",
        f"rollout.max_new_tokens={work.max_new_tokens}",
        "rollout.max_context=1024",
        f"train.steps={steps}",
        f"train.lr={work.lr}",
        "train.skip_zero_advantage=false",
        "checkpoint.every=0",
    ]


def read_steps(folder: Path) -> list[dict[str, float]]:
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
