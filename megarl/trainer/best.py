"""`checkpoint.best`: keeps the model at which a metric was at its best."""

import difflib
import json
import logging
import math
from collections.abc import Mapping
from pathlib import Path

from megarl.config import Config
from megarl.distributed.ranks import Mesh
from megarl.errors import UserError
from megarl.resharding.export import export_adapter, export_model
from megarl.workers.actor import Actor

logger = logging.getLogger(__name__)

_RECORD = "best.json"


class BestModel:
    """All ranks call `consider` together. The record is written with the model, so a resume trusts it."""

    def __init__(self, config: Config, mesh: Mesh) -> None:
        self._config, self._mesh, self._folder = config, mesh, Path(config.run.dir, "best")
        self._metric, self._sign = (
            str(config.checkpoint.best),
            1 if config.checkpoint.best_mode == "max" else -1,
        )
        self._best, self._seen = -math.inf, False  # times the sign
        if mesh.rank == 0 and (self._folder / _RECORD).is_file():
            record = json.loads((self._folder / _RECORD).read_bytes())
            if (record["metric"], record["mode"]) == (self._metric, config.checkpoint.best_mode):
                self._best, self._seen = self._sign * record["value"], True

    def consider(self, step: int, metrics: Mapping[str, float], actor: Actor) -> None:
        """`metrics` are rank 0's. The earliest of equal values stays."""
        record, problem = self._mesh.broadcast(self._judge(step, metrics) if self._mesh.rank == 0 else None)
        if problem:
            raise UserError(problem)
        if record:
            weights = actor.weights(self._config.rollout.bucket_mb)
            if actor.source.adapter:
                export_adapter(weights, actor.source, self._folder.with_name("best-adapter"))
            export_model(weights, actor.source, self._folder, self._mesh, notes={_RECORD: record})
            self._mesh.barrier()

    def _judge(self, step: int, metrics: Mapping[str, float]) -> tuple[str | None, str | None]:
        """The record of a new best, and what is wrong if the metric should be there and is not."""
        value = metrics.get(self._metric)
        if value is None:
            is_learning = step > self._config.critic.warmup_steps
            is_due = metrics.get("eval/scored", 0) > 0 if self._metric.startswith("eval/") else is_learning
            if is_due and not self._seen:
                self._seen = True
                nearest = difflib.get_close_matches(self._metric, list(metrics), n=3, cutoff=0)
                problem = f"checkpoint.best={self._metric} is not among step {step}'s metrics; see {nearest}"
                if self._metric.startswith("eval/"):
                    return None, problem
                logger.warning(problem)  # a loop or a reward may log it only later
            return None, None
        self._seen = True
        if not (math.isfinite(value) and self._sign * value > self._best):
            return None, None
        self._best = self._sign * value
        record = {
            "step": step,
            "metric": self._metric,
            "mode": self._config.checkpoint.best_mode,
            "value": value,
        }
        if self._metric.startswith("eval/"):
            record["scored"] = scored = metrics["eval/scored"]
            if scored < 1:
                logger.warning(
                    f"step {step} is the best so far, but only {scored:.0%} of its episodes were scored"
                )
        return json.dumps(record) + "\n", None
