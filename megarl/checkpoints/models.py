"""Exports the actor to the run folder as a Hugging Face model, together with its adapter if it has one."""

import logging
import shutil
from collections.abc import Mapping

import torch

from megarl.checkpoints.run_folder import MODEL_FILES, MODELS, RunFolder
from megarl.models.adapter import loses_update
from megarl.resharding.export import export_adapter, export_model
from megarl.workers.actor import Actor

logger = logging.getLogger(__name__)


def publish_model(
    folder: RunFolder,
    name: str,
    actor: Actor,
    step: int,
    bucket_mb: float,
    keeps_old: bool,
    notes: Mapping[str, str] | None = None,
) -> None:
    """Exports to `name`, one of `MODELS`. `notes` are extra small files. All trainers call this together."""
    mesh, source = actor.mesh, actor.source
    needs_fp32 = actor.adapter is not None and loses_update(**mesh.add_up(actor.adapter.rounding()))
    if needs_fp32 and mesh.rank == 0:
        logger.info(
            f"{name}/ is in float32, as merging the adapter into {actor.dtype} would round its update."
        )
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
