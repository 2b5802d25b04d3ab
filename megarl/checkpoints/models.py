"""Exports the actor to the run folder as a Hugging Face model with any adapter: the last, or the best."""

import difflib
import json
import logging
import math
import shutil
from collections.abc import Mapping
from typing import Any

import torch

from megarl.checkpoints.run_folder import MODEL_FILES, MODELS, RunFolder
from megarl.config import Config
from megarl.distributed.ranks import Mesh
from megarl.errors import UserError
from megarl.masking import without_secrets
from megarl.models.adapter import loses_update
from megarl.resharding.export import export_adapter, export_model
from megarl.workers.trainee import Trainee

logger = logging.getLogger(__name__)

_RECORD = "best.json"
_SCORING_KEYS = {
    "reward": ("fn", "weights", "group_fn", "args"),
    "data": ("eval",),
    "eval": ("reward_fn", "pass_fn"),
}


def publish_model(
    folder: RunFolder,
    name: str,
    actor: Trainee,
    step: int,
    bucket_mb: float,
    keeps_old: bool,
    notes: Mapping[str, str] | None = None,
) -> None:
    """Exports to `name`, one of `MODELS`. `notes` are extra small files. All trainers call this together."""
    mesh, source = actor.mesh, actor.source
    needs_fp32 = actor.adapter is not None and loses_update(**mesh.add_up(actor.adapter.rounding()))
    if needs_fp32 and mesh.rank == 0:
        reason = f"merging the adapter into {actor.dtype} would round its update"
        logger.info(f"{name}/ is in float32, as {reason}.")
    staging = mesh.broadcast(folder.new_staging_folder() if mesh.rank == 0 else None)
    try:
        weights = actor.weights(bucket_mb, torch.float32 if needs_fp32 else None)
        export_model(weights, source, staging / name, mesh, notes=notes)
        if source.adapter:
            export_adapter(actor.weights(bucket_mb), source, staging / MODELS[name], notes)
    except BaseException:
        shutil.rmtree(staging, ignore_errors=True)
        raise
    if mesh.rank == 0 and (archive := folder.publish(staging, step, keeps_old, stays_out=MODEL_FILES)):
        logger.info(f"What {name}/ held before is in {archive}.")
    mesh.barrier()


class BestModel:
    """Exports the best model by `checkpoint.best`. `best.json` is written with it, for a resume to trust."""

    def __init__(self, config: Config, mesh: Mesh, folder: RunFolder, measured_by: str) -> None:
        """`measured_by` is a digest of everything but the model that affects the metric."""
        self._config, self._mesh, self._folder, self._measured_by = config, mesh, folder, measured_by
        self._metric, self._mode = str(config.checkpoint.best), config.checkpoint.best_mode
        self._sign = 1 if self._mode == "max" else -1
        self._is_eval = self._metric.startswith("eval/")
        suite = config.suite_of(self._metric)
        self._share_scored = f"eval/{suite}/scored" if suite else "eval/scored"
        self._best, self._scored, self._seen = -math.inf, 1.0, False  # `_best` is multiplied by the sign
        path = folder.path / "best" / _RECORD
        if mesh.rank == 0 and f"best/{_RECORD}" in folder.files and path.is_file():
            self._resume_from(json.loads(path.read_bytes()))

    def consider(self, step: int, metrics: Mapping[str, float], actor: Trainee) -> None:
        """Exports the actor if rank 0's `metrics` are strictly better. All ranks call this together."""
        record, problem = self._mesh.broadcast(self._compare(step, metrics) if self._mesh.rank == 0 else None)
        if problem:
            raise UserError(problem)
        if record:
            bucket_mb = self._config.rollout.bucket_mb
            notes = {_RECORD: record}
            publish_model(self._folder, "best", actor, step, bucket_mb, keeps_old=False, notes=notes)

    def _resume_from(self, record: dict[str, Any]) -> None:
        is_comparable = record.get("measured_by", self._measured_by) == self._measured_by
        if "measured_by" not in record:  # 0.2.0 stored no digest, so compare its configuration
            is_comparable = all(
                without_secrets(self._folder.earlier_config.get(section, {}).get(key, now))
                == without_secrets(now)
                for section, keys in _SCORING_KEYS.items()
                for key in keys
                for now in [getattr(getattr(self._config, section), key)]
            )
        if is_comparable and (record["metric"], record["mode"]) == (self._metric, self._mode):
            self._best, self._scored = self._sign * record["value"], record.get("scored") or 1
            self._seen = True
        else:
            archive = self._folder.retire("best")
            logger.info(f"The best model so far was measured in another way, so it has moved to {archive}.")

    def _compare(self, step: int, metrics: Mapping[str, float]) -> tuple[str | None, str | None]:
        """Returns the JSON record of a new best, if any, and an error if the metric is wrongly missing."""
        value = metrics.get(self._metric)
        if value is None:
            return None, self._report_missing(step, metrics)
        self._seen, scored = True, metrics.get(self._share_scored, 1) if self._is_eval else 1
        if not (math.isfinite(value) and self._is_better(self._sign * value, scored)):
            return None, None
        self._best, self._scored = self._sign * value, scored
        record = {"step": step, "metric": self._metric, "mode": self._mode, "value": value}
        record |= {"scored": scored} if self._is_eval else {}
        return json.dumps(record | {"measured_by": self._measured_by}) + "\n", None

    def _is_better(self, value: float, scored: float) -> bool:
        """Compares two means. Unscored episodes count as 0, or as the lower mean if that is negative."""
        if "pass@" in self._metric or scored == self._scored or not math.isfinite(self._best):
            return value > self._best
        worst = min(0, value, self._best)
        return (value - worst) * scored > (self._best - worst) * self._scored

    def _report_missing(self, step: int, metrics: Mapping[str, float]) -> str | None:
        is_warmed_up = step > self._config.critic.warmup_steps
        is_due = metrics.get(self._share_scored, 0) > 0 if self._is_eval else is_warmed_up
        if self._seen or not is_due:
            return None
        self._seen = True
        nearest = difflib.get_close_matches(self._metric, list(metrics), n=3, cutoff=0)
        problem = f"checkpoint.best={self._metric} is not among step {step}'s metrics; see {nearest}"
        if self._is_eval or difflib.get_close_matches(self._metric, nearest, cutoff=0.85):
            return problem
        logger.warning(f"{problem}. The run goes on, as a loop or a reward may log it later")
        return None
