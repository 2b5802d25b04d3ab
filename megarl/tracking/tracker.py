"""Writes each step's metrics to `metrics.jsonl`, TensorBoard and Weights & Biases."""

import importlib.util
import json
import logging
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch.utils.tensorboard import SummaryWriter

from megarl.errors import UserError
from megarl.tracking.config import LogConfig

logger = logging.getLogger(__name__)


def check_wandb(config: LogConfig) -> None:
    if "wandb" in config.trajectories and not config.wandb_project:
        raise UserError("log.trajectories=wandb needs log.wandb_project")
    if config.wandb_project and not importlib.util.find_spec("wandb"):
        raise UserError("log.wandb_project needs the wandb package: install megarl's `wandb` extra")


class Tracker:
    """Rank 0 alone has one. Only a failure to write `metrics.jsonl` stops the run."""

    def __init__(
        self, config: LogConfig, folder: Path, settings: Mapping[str, Any], steps_done: int = 0
    ) -> None:
        """W&B shows the `settings`. What TensorBoard has beyond `steps_done` is hidden."""
        self._folder = folder
        self._failures: set[tuple[str, str]] = set()
        self.tensorboard = SummaryWriter(
            folder / "tensorboard", purge_step=steps_done + 1 if steps_done else None
        )
        self.wandb: Any = None
        if config.wandb_project:
            with self.tolerating("wandb"):
                self._start_wandb(config.wandb_project, settings, resumes=steps_done > 0)

    def log_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        row = {name: value if math.isfinite(value) else None for name, value in sorted(metrics.items())}
        with (self._folder / "metrics.jsonl").open("a") as file:
            file.write(json.dumps({"step": step, **row}) + "\n")
        with self.tolerating("tensorboard"):
            for name, value in metrics.items():
                self.tensorboard.add_scalar(name, value, step)
            self.tensorboard.flush()
        if self.wandb:
            with self.tolerating("wandb"):
                self.wandb.log(dict(metrics), step=step, commit=True)

    def close(self) -> None:
        with self.tolerating("tensorboard"):
            self.tensorboard.close()
        if self.wandb:
            with self.tolerating("wandb"):
                self.wandb.finish()

    @contextmanager
    def tolerating(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.warn_of(name, f"{type(error).__name__}: {error}")

    def warn_of(self, name: str, problem: str) -> None:
        """Once for each logger and type of exception."""
        kind = (name, problem.partition(":")[0])
        if kind not in self._failures:
            self._failures.add(kind)
            logger.warning(f"the logger {name} failed, and training goes on: {problem}")

    def _start_wandb(self, project: str, settings: Mapping[str, Any], resumes: bool) -> None:
        import wandb

        id_file = self._folder / ".wandb-id"
        earlier = id_file.read_text() if resumes and id_file.is_file() else None
        self.wandb = wandb.init(
            project=project,
            name=self._folder.name,
            dir=self._folder,
            config=dict(settings),
            id=earlier,
            resume="allow" if earlier else None,
        )
        id_file.write_text(self.wandb.id)
