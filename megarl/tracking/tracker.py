"""Writes each step's metrics to `metrics.jsonl`, TensorBoard and the other trackers."""

import json
import logging
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch.utils.tensorboard import SummaryWriter

from megarl.checkpoints.ownership import OwnedFolder
from megarl.config.run import LogConfig
from megarl.plugins import accepted_keywords
from megarl.tracking.trackers import MlflowTracker, find_trackers

logger = logging.getLogger(__name__)

_WANDB_RUN_FILE = ".wandb-id"  # holds the W&B run's id and the last step sent
# By default W&B uploads the command line, console output and repository URL, which may contain secrets.
_WANDB_PRIVACY: dict[str, Any] = {"x_disable_meta": True, "console": "off", "disable_git": True}


class Tracker:
    """Logs metrics, on rank 0 only. Only a failure to write `metrics.jsonl` stops the run."""

    def __init__(
        self, config: LogConfig, folder: OwnedFolder, settings: Mapping[str, Any], steps_done: int = 0
    ) -> None:
        """`settings` is the config that W&B shows. TensorBoard's steps after `steps_done` are purged."""
        self.folder = folder
        self._failures: set[tuple[str, str]] = set()
        self._metrics_file = folder.claim("metrics.jsonl")
        self.tensorboard = self._open_tensorboard(steps_done)
        self.wandb: Any = None
        if config.wandb_project:
            with self.warn_on_failure("wandb"):
                self._start_wandb(config.wandb_project, settings, steps_done)
        self._others: dict[str, Any] = {}  # functions, or objects with `log` and perhaps `close`
        if config.mlflow_experiment:
            with self.warn_on_failure("mlflow"):
                self._others["mlflow"] = MlflowTracker(config.mlflow_experiment, folder, settings, steps_done)
        for name, plugin in find_trackers(config).items():
            offered = {"settings": settings, "folder": folder.path}
            with self.warn_on_failure(name):
                self._others[name] = (
                    plugin(**accepted_keywords(plugin, offered)) if isinstance(plugin, type) else plugin
                )

    def log_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        row = {name: value if math.isfinite(value) else None for name, value in sorted(metrics.items())}
        with self._metrics_file.open("a") as file:
            file.write(json.dumps({"step": step, **row}) + "\n")
        with self.warn_on_failure("tensorboard"):
            for name, value in metrics.items():
                self.tensorboard.add_scalar(name, value, step)
            self.tensorboard.flush()
        if self.wandb:
            with self.warn_on_failure("wandb"):
                self.send_to_wandb(metrics, step, commit=True)
        for name, other in self._others.items():
            with self.warn_on_failure(name):
                getattr(other, "log", other)(step, dict(metrics))

    def send_to_wandb(self, values: Mapping[str, Any], step: int, commit: bool) -> None:
        self.folder.claim(_WANDB_RUN_FILE).write_text(f"{self.wandb.id} {step}")
        self.wandb.log(dict(values), step=step, commit=commit)

    def close(self) -> None:
        with self.warn_on_failure("tensorboard"):
            self.tensorboard.close()
        if self.wandb:
            with self.warn_on_failure("wandb"):
                self.wandb.finish()
        for name, other in self._others.items():
            with self.warn_on_failure(name):
                getattr(other, "close", lambda: None)()

    @contextmanager
    def warn_on_failure(self, name: str) -> Iterator[None]:
        """Turns a logger's exception into a warning, once for each logger and exception type."""
        try:
            yield
        except Exception as error:
            if (name, type(error).__name__) not in self._failures:
                self._failures.add((name, type(error).__name__))
                problem = f"{type(error).__name__}: {error}"
                logger.warning(f"the logger {name} failed, and training goes on: {problem}")

    def _open_tensorboard(self, steps_done: int) -> SummaryWriter:
        """`SummaryWriter` names its own file, so the file is recorded after it is created."""
        self.folder.make_folder("tensorboard")
        purge_step = steps_done + 1 if steps_done else None
        with self.folder.recording("tensorboard"):
            return SummaryWriter(self.folder.path / "tensorboard", purge_step=purge_step)

    def _start_wandb(self, project: str, settings: Mapping[str, Any], steps_done: int) -> None:
        """W&B cannot rewind. If its run is past `steps_done`, start a new one and resend `metrics.jsonl`."""
        import wandb

        stored = self.folder.path / _WANDB_RUN_FILE
        run_id, _, last_step = (stored.read_text() if steps_done and stored.is_file() else "").partition(" ")
        can_resume = last_step.isdecimal() and int(last_step) <= steps_done
        self.wandb = wandb.init(
            project=project,
            name=self.folder.path.name,
            dir=self.folder.path,
            config=dict(settings),
            id=run_id if can_resume else None,
            resume="allow" if can_resume else None,
            settings=wandb.Settings(**_WANDB_PRIVACY),
        )
        if not can_resume and self._metrics_file.is_file():
            for row in map(json.loads, self._metrics_file.read_text().splitlines()):
                step = row.pop("step")
                values = {name: value for name, value in row.items() if value is not None}
                self.send_to_wandb(values, step, commit=True)
