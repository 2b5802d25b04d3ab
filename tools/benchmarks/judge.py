"""How long a step of 256 episodes waits for a judge that takes 2 s a call."""

import importlib
import json
import tempfile
from pathlib import Path
from statistics import median
from typing import Any

import megarl
from megarl.recipes.grpo.__main__ import train
from tools.benchmarks.models import SMALL, write_model
from tools.benchmarks.workloads import read_steps

JUDGES: Any = importlib.import_module("tests.support.judges")


def rollout_seconds(folder: Path, model: str, seconds_a_call: float) -> float:
    with JUDGES.mock_judge(at_once=256, seconds=seconds_a_call) as judge:
        settings = [
            f"model.path={model}",
            f"run.dir={folder / str(seconds_a_call)}",
            f"data.train={folder / 'rows.jsonl'}",
            "reward.fn=judge",
            f"reward.args={json.dumps(judge.args)}",
            "reward.max_concurrency=256",
            "rollout.prompts_per_step=32",
            "rollout.max_new_tokens=8",
            "train.steps=4",
            "checkpoint.every=0",
        ]
        train(megarl.load_config(settings))
    assert len(judge.calls) == 4 * 256 and not judge.refused
    return median(step["time/rollout"] for step in read_steps(folder / str(seconds_a_call))[1:])


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "rows.jsonl").write_text(
            "".join(json.dumps({"prompt": f"Say {n}."}) + "\n" for n in range(99))
        )
        model = write_model(folder / "model", SMALL)
        at_once, slow = (rollout_seconds(folder, model, seconds) for seconds in (0, 2))
    print(
        f"A rollout takes {at_once:.2f} s with a judge that answers at once, and {slow:.2f} s at 2 s a call."
    )


if __name__ == "__main__":
    main()
