"""Reports a run's metrics, trajectories and progress, and warns of a logprob gap that is too large."""

import dataclasses
import logging
import os
from collections.abc import Mapping

from megarl.checkpoints.run_folder import RunFolder
from megarl.config import Config
from megarl.config.loading import public_settings
from megarl.distributed.ranks import Job
from megarl.errors import UserError
from megarl.masking import is_secret, secrets_in
from megarl.samples import GapLimit
from megarl.tracking.progress import Display
from megarl.tracking.timing import Stopwatch
from megarl.tracking.tracker import Tracker
from megarl.tracking.trajectories import TrajectoryLog

logger = logging.getLogger(__name__)


class Reporter:
    """Collects a step's metrics and writes them. Every rank has one, and only rank 0's are written."""

    def __init__(
        self, config: Config, folder: RunFolder, job: Job, display: Display, steps_done: int
    ) -> None:
        self.display, self.clock = display, Stopwatch()
        self._metrics: dict[str, float] = {}
        self._tracker = None
        if job.rank == 0:
            self._tracker = Tracker(config.log, folder, public_settings(config), steps_done)
        self.trajectories = TrajectoryLog(
            config.log, folder.path / "trajectories", job, self._tracker, _secrets(config)
        )

    def close(self) -> None:
        if self._tracker:
            self._tracker.close()

    def log(self, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            try:
                self._metrics[name] = value if isinstance(value, int) else float(value)
            except (TypeError, ValueError, RuntimeError) as error:
                raise UserError(f"run.log takes one number for each name, and {name} is {value!r}") from error

    @property
    def pending(self) -> dict[str, float]:
        """The metrics logged since the last `write`."""
        return dict(self._metrics)

    def write(self, step: int) -> None:
        metrics, self._metrics = self._metrics, {}
        if metrics and self._tracker:
            self._tracker.log_metrics(step, metrics)
            self.display.finished(step, metrics)

    def report_gap(self, gap: float, limit: GapLimit) -> None:
        """Logs the mean absolute difference between the trainer's logprobs and the engine's."""
        self.log({"rollout/logprob_gap": gap})
        if self._tracker and not limit.stops_the_run and (problem := limit.problem(gap)):
            logger.warning(problem)


def _secrets(config: Config) -> set[str]:
    """The secrets in the configuration, and those in environment variables, which an agent may inherit."""
    variables = {name: value for name, value in os.environ.items() if is_secret(name, value)}
    return secrets_in([dataclasses.asdict(config), variables], config.as_written)
