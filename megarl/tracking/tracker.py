"""Writes each step's metrics to `metrics.jsonl`, TensorBoard and Weights & Biases."""

import importlib.util
import json
import logging
import math
import secrets
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, Protocol

from torch.utils.tensorboard import SummaryWriter

from megarl.config.log import LogConfig
from megarl.errors import UserError

logger = logging.getLogger(__name__)

_WANDB_RUN = ".wandb-id"  # and the last step that it was sent
# Else W&B uploads the command line, the console and the repository's URL, any of which may hold a secret.
_PRIVATE: dict[str, Any] = {"x_disable_meta": True, "console": "off", "disable_git": True}


def check_wandb(config: LogConfig) -> None:
    if "wandb" in config.trajectories and not config.wandb_project:
        raise UserError("log.trajectories=wandb needs log.wandb_project")
    if config.wandb_project and not importlib.util.find_spec("wandb"):
        raise UserError("log.wandb_project needs the wandb package: install megarl's `wandb` extra")


class Outputs(Protocol):
    """The run's folder, which records each file before it is written."""

    path: Path

    def claim(self, name: str, step: int | None = None) -> Path: ...

    def make_folder(self, name: str) -> None: ...

    def record(self, name: str) -> None: ...

    def recording(self, name: str) -> AbstractContextManager[None]: ...


class Tracker:
    """Rank 0 alone has one. Only a failure to write `metrics.jsonl` stops the run."""

    def __init__(
        self, config: LogConfig, folder: Outputs, settings: Mapping[str, Any], steps_done: int = 0
    ) -> None:
        """W&B shows the `settings`. What TensorBoard has beyond `steps_done` is hidden."""
        self.folder = folder
        self._failures: set[tuple[str, str]] = set()
        self._metrics_file = folder.claim("metrics.jsonl")
        self.tensorboard = self._open_tensorboard(steps_done)
        self.wandb: Any = None
        if config.wandb_project:
            with self.tolerating("wandb"):
                self._start_wandb(config.wandb_project, settings, steps_done)

    def log_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        row = {name: value if math.isfinite(value) else None for name, value in sorted(metrics.items())}
        with self._metrics_file.open("a") as file:
            file.write(json.dumps({"step": step, **row}) + "\n")
        with self.tolerating("tensorboard"):
            for name, value in metrics.items():
                self.tensorboard.add_scalar(name, value, step)
            self.tensorboard.flush()
        if self.wandb:
            with self.tolerating("wandb"):
                self.send_to_wandb(metrics, step, commit=True)

    def send_to_wandb(self, values: Mapping[str, Any], step: int, commit: bool) -> None:
        self.folder.claim(_WANDB_RUN).write_text(f"{self.wandb.id} {step}")
        self.wandb.log(dict(values), step=step, commit=commit)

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

    def _open_tensorboard(self, steps_done: int) -> SummaryWriter:
        """It names its file itself, so that is recorded afterwards."""
        folder, suffix = self.folder.path / "tensorboard", f".{secrets.token_hex(4)}"
        self.folder.make_folder(folder.name)
        writer = SummaryWriter(
            folder, purge_step=steps_done + 1 if steps_done else None, filename_suffix=suffix
        )
        for path in folder.glob(f"*{suffix}"):
            self.folder.record(f"{folder.name}/{path.name}")
        return writer

    def _start_wandb(self, project: str, settings: Mapping[str, Any], steps_done: int) -> None:
        """W&B cannot take a step back. If it has later ones, a new run gets the steps that still count."""
        import wandb

        stored = self.folder.path / _WANDB_RUN
        earlier, _, last = (stored.read_text() if steps_done and stored.is_file() else "").partition(" ")
        goes_on = last.isdecimal() and int(last) <= steps_done
        self.wandb = wandb.init(
            project=project,
            name=self.folder.path.name,
            dir=self.folder.path,
            config=dict(settings),
            id=earlier if goes_on else None,
            resume="allow" if goes_on else None,
            settings=wandb.Settings(**_PRIVATE),
        )
        if not goes_on and self._metrics_file.is_file():
            for row in map(json.loads, self._metrics_file.read_text().splitlines()):
                step = row.pop("step")
                self.send_to_wandb({name: each for name, each in row.items() if each is not None}, step, True)
