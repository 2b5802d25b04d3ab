"""Further receivers of each step's metrics: MLflow, and the user's own in `log.trackers`."""

import importlib.util
import inspect
import json
import math
import os
import re
import time
from collections.abc import Mapping
from typing import Any

from megarl.checkpoints.ownership import OwnedFolder
from megarl.config.run import LogConfig
from megarl.errors import UserError
from megarl.plugins import load_plugin

_MLFLOW_RUN_FILE = ".mlflow-id"  # holds the run's id and the last step sent
# By default MLflow reports its own use, and retries a request for four minutes.
_MLFLOW_DEFAULTS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "15",
}
_PAUSE_SECONDS = 600  # after a failure


def find_trackers(config: LogConfig) -> dict[str, Any]:
    """Loads the function or class of each of the user's trackers, by its name."""
    if config.mlflow_experiment and not importlib.util.find_spec("mlflow"):
        raise UserError("log.mlflow_experiment needs the mlflow package: install megarl's `mlflow` extra")
    plugins = {name: load_plugin(name, "log.trackers", {}) for name in config.trackers}
    for name, plugin in plugins.items():
        if inspect.isclass(plugin) and not hasattr(plugin, "log"):
            raise UserError(f"log.trackers: {name} has no method log(step, metrics)")
    return plugins


class MlflowTracker:
    """MLflow cannot rewind. If its run is past `steps_done`, start a new one and resend the metrics."""

    def __init__(
        self, experiment: str, folder: OwnedFolder, settings: Mapping[str, Any], steps_done: int
    ) -> None:
        for name, value in _MLFLOW_DEFAULTS.items():
            os.environ.setdefault(name, value)
        from mlflow import MlflowClient

        self._unsent: list[Any] = []
        self._next_try = 0.0
        self._client, self._record = MlflowClient(), folder.claim(_MLFLOW_RUN_FILE)
        stored = self._record.read_text() if steps_done and self._record.is_file() else ""
        self._id, _, last_step = stored.partition(" ")
        if last_step.isdecimal() and int(last_step) <= steps_done:
            self._client.update_run(self._id, status="RUNNING")
            return
        found = self._client.get_experiment_by_name(experiment)
        experiment_id = found.experiment_id if found else self._client.create_experiment(experiment)
        self._id = self._client.create_run(experiment_id, run_name=folder.path.name).info.run_id
        self._log_settings(settings)
        metrics_file = folder.path / "metrics.jsonl"
        for row in map(json.loads, metrics_file.read_text().splitlines() if metrics_file.is_file() else ()):
            self.log(row.pop("step"), {name: value for name, value in row.items() if value is not None})

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        from mlflow.entities import Metric

        now = int(1000 * time.time())
        self._record.write_text(f"{self._id} {step}")
        finite = {name: float(value) for name, value in metrics.items() if math.isfinite(value)}
        self._unsent += [Metric(_mlflow_name(name), value, now, step) for name, value in finite.items()]
        if time.monotonic() >= self._next_try:
            self._send()

    def close(self) -> None:
        self._send()
        self._client.set_terminated(self._id)

    def _send(self) -> None:
        self._next_try = time.monotonic() + _PAUSE_SECONDS
        self._client.log_batch(self._id, self._unsent)
        self._unsent, self._next_try = [], 0.0

    def _log_settings(self, settings: Mapping[str, Any]) -> None:
        from mlflow.entities import Param

        params = [
            Param(f"{section}.{name}", str(value)[:500])
            for section, members in settings.items()
            for name, value in members.items()
        ]
        self._client.log_batch(self._id, params=params)


def _mlflow_name(metric: str) -> str:
    """MLflow allows few signs in a name, so `pass@4` becomes `pass_at_4`."""
    return re.sub(r"[^\w./ -]", "_", metric.replace("@", "_at_"))
