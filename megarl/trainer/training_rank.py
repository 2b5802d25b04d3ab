"""Opens what a training rank needs around the loop: checkpoints, metrics, stop requests and steps."""

import logging
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

from megarl.checkpoints.best import BestModel
from megarl.checkpoints.identity import measurement
from megarl.checkpoints.resuming import Checkpoints
from megarl.distributed.ranks import Mesh
from megarl.generation.remote import ControlChannel
from megarl.trainer.out_of_memory import BudgetRecord
from megarl.trainer.reporter import Reporter
from megarl.trainer.shutdown import Shutdown
from megarl.trainer.startup import RankContext
from megarl.trainer.steps import Steps
from megarl.trainer.stopping import StopRequests

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Trainer:
    """The parts of an open run, on a rank that trains."""

    context: RankContext
    mesh: Mesh
    reporter: Reporter
    stop: StopRequests
    channel: ControlChannel | None  # under `rollout.ranks`
    steps: Steps
    shutdown: Shutdown
    resources: ExitStack  # which closes when the run ends


def open_trainer(
    context: RankContext, mesh: Mesh, revisions: Mapping[str, str], resources: ExitStack
) -> Trainer:
    """Finds the checkpoint to resume from, and begins the run. `revisions` are the models' hub commits."""
    config, job, folder, rows = context.config, context.job, context.folder, context.rows
    data_digest = rows.train.digest if rows.train else None
    checkpoints = resources.enter_context(Checkpoints(config, context.source, data_digest, mesh))
    unreported = mesh.broadcast(_prepare_folder(context, checkpoints, revisions) if job.rank == 0 else None)
    reported_steps = checkpoints.step - 1 if unreported else checkpoints.step
    reporter = Reporter(config, folder, job, context.display, reported_steps)
    resources.callback(reporter.close)
    stop, channel, best = context.listen_for_stops(resources), None, None
    if config.rollout.ranks:
        channel = resources.enter_context(ControlChannel(job, config.rollout.ranks))
    if config.checkpoint.best and config.train.steps:
        measured_by = measurement(config, checkpoints.identity, rows.eval.digest if rows.eval else None)
        best = BestModel(config, mesh, folder, measured_by)
    record = BudgetRecord(config, folder, job)
    steps = Steps(context, best, reporter, checkpoints, unreported, stop, record)
    resources.callback(steps.abandon)
    exit_process = partial(context.hard_exit.exit_quietly, reporter)
    shutdown = resources.enter_context(Shutdown(context.watchdog, job, record, steps, exit_process))
    return Trainer(context, mesh, reporter, stop, channel, steps, shutdown, resources)


def _prepare_folder(
    context: RankContext, checkpoints: Checkpoints, revisions: Mapping[str, str]
) -> dict[str, float] | None:
    """Prepares the run folder on rank 0. Returns the checkpoint's metrics if its evaluation is pending."""
    config, folder, job, step = context.config, context.folder, context.job, checkpoints.step
    folder.begin(config, step, revisions)
    for change in checkpoints.changes:
        key, before, after = change.key, change.before, change.after
        folder.record_change(step + 1, key, before, after)
        logger.info(f"From step {step + 1} on, {key} changes from {before!r} to {after!r}.")
    if config.generates and config.rollout.engine == "sglang":
        first = job.size - config.rollout.ranks if config.rollout.ranks else 0
        for rank in range(first, job.size):
            is_leader = (rank - first) % config.rollout.tp == 0
            if is_leader or job.nodes[rank] != job.nodes[rank - 1]:  # a replica has a server on each node
                folder.claim(f"logs/sglang-{rank}.log")
                folder.claim(f"logs/sglang-{rank}/config.json")
    if not checkpoints.unreported or folder.has_evaluation_of(step):
        return None
    folder.truncate_metrics_from(step)
    return checkpoints.unreported
