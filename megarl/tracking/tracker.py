"""Sends each step's metrics and trajectories wherever the configuration asks."""

import dataclasses
import importlib.util
import inspect
import json
import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch.utils.tensorboard import SummaryWriter

from megarl.config import Config, LogConfig
from megarl.errors import UserError
from megarl.plugins import accepted_keywords, load_plugin
from megarl.samples import Trajectory
from megarl.tracking.trajectories import CsvLogger, JsonlLogger, TensorBoardLogger, WandbLogger

logger = logging.getLogger(__name__)

_BUILT_IN = {"csv": CsvLogger, "jsonl": JsonlLogger, "tensorboard": TensorBoardLogger, "wandb": WandbLogger}


def find_loggers(config: LogConfig) -> dict[str, Any]:
    """Each trajectory logger's class or function."""
    if "wandb" in config.trajectories and not config.wandb_project:
        raise UserError("log.trajectories=wandb needs log.wandb_project")
    if config.wandb_project and not importlib.util.find_spec("wandb"):
        raise UserError("log.wandb_project needs the wandb package: install megarl's `wandb` extra")
    found = {name: load_plugin(name, "log.trajectories", _BUILT_IN) for name in config.trajectories}
    for name, plugin in found.items():
        if inspect.isclass(plugin) and not hasattr(plugin, "log"):
            raise UserError(f"log.trajectories: {name} has no method log(step, prompts, responses, rewards)")
    return found


def _log_method(plugin: Any, destination: Any) -> Any:
    arguments = [destination][: len(inspect.signature(plugin).parameters)]
    return plugin(*arguments).log if isinstance(plugin, type) else plugin


class Tracker:
    """Rank 0 alone has one. Only a failure to write `metrics.jsonl` stops the run."""

    def __init__(self, config: Config, first_step: int = 0) -> None:
        """What TensorBoard has from `first_step` on is hidden."""
        self._folder, self._limit = Path(config.run.dir), config.log.max_trajectories
        self._failures: set[tuple[str, type]] = set()
        self._tensorboard = SummaryWriter(self._folder / "tensorboard", purge_step=first_step or None)
        self._wandb: Any = None
        if project := config.log.wandb_project:
            with self._tolerated("wandb"):
                import wandb

                settings, kept = dataclasses.asdict(config), self._folder / ".wandb-id"
                earlier = kept.read_text() if first_step and kept.is_file() else None
                self._wandb = wandb.init(
                    project=project,
                    name=self._folder.name,
                    dir=self._folder,
                    config=settings,
                    id=earlier,
                    resume="allow" if earlier else None,
                )
                kept.write_text(self._wandb.id)
        self._loggers: dict[str, Callable[..., None]] = {}
        for name, plugin in find_loggers(config.log).items():
            destination = {"tensorboard": self._tensorboard, "wandb": self._wandb}.get(
                name, self._folder / "trajectories"
            )
            with self._tolerated(name):
                if destination is not None:  # W&B may have failed to start
                    self._loggers[name] = _log_method(plugin, destination)

    def log_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        row = {name: value if math.isfinite(value) else None for name, value in sorted(metrics.items())}
        with (self._folder / "metrics.jsonl").open("a") as file:
            file.write(json.dumps({"step": step, **row}) + "\n")
        with self._tolerated("tensorboard"):
            for name, value in metrics.items():
                self._tensorboard.add_scalar(name, value, step)
            self._tensorboard.flush()
        if self._wandb:
            with self._tolerated("wandb"):
                self._wandb.log(dict(metrics), step=step, commit=True)

    def log_trajectories(self, step: int, split: str, trajectories: Sequence[Trajectory]) -> None:
        shown = trajectories[: self._limit]
        for name, log in self._loggers.items() if shown else ():
            columns = {
                f.name: [getattr(each, f.name) for each in shown] for f in dataclasses.fields(Trajectory)
            }
            prompts, responses, rewards = map(columns.pop, ("prompt", "response", "reward"))
            with self._tolerated(name):
                more = accepted_keywords(log, {"split": split, **columns})
                if split == "train" or "split" in more:
                    log(step, prompts, responses, rewards, **more)

    def close(self) -> None:
        with self._tolerated("tensorboard"):
            self._tensorboard.close()
        if self._wandb:
            with self._tolerated("wandb"):
                self._wandb.finish()

    @contextmanager
    def _tolerated(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if (name, type(error)) not in self._failures:
                self._failures.add((name, type(error)))
                logger.warning(
                    f"the logger {name} failed, and training goes on: {type(error).__name__}: {error}"
                )
