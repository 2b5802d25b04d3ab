"""Writes each step's metrics and trajectories."""

import csv
import dataclasses
import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from torch.utils.tensorboard import SummaryWriter

from megarl.config import LogConfig
from megarl.samples import Trajectory


class Tracker:
    """Rank 0 alone has one."""

    def __init__(self, config: LogConfig, folder: Path) -> None:
        self._folder = folder
        self._tensorboard = SummaryWriter(folder / "tensorboard")

    def log_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        with (self._folder / "metrics.jsonl").open("a") as file:
            file.write(json.dumps({"step": step, **dict(sorted(metrics.items()))}) + "\n")
        for name, value in metrics.items():
            self._tensorboard.add_scalar(name, value, step)
        self._tensorboard.flush()

    def log_trajectories(self, step: int, split: str, trajectories: Sequence[Trajectory]) -> None:
        path = self._folder / "trajectories" / f"{split}_{step:06}.csv"
        path.parent.mkdir(exist_ok=True)
        with path.open("w", newline="", encoding="utf-8-sig") as file:
            writer = csv.writer(file)
            writer.writerow(["step", *(field.name for field in dataclasses.fields(Trajectory))])
            writer.writerows([step, *dataclasses.astuple(each)] for each in trajectories)

    def close(self) -> None:
        self._tensorboard.close()
