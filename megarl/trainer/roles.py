"""The two roles that a rank can take after start-up: it trains, or it only generates."""

import logging
from collections.abc import Mapping
from contextlib import closing

from megarl.checkpoints.resuming import Checkpoints
from megarl.distributed.ranks import Mesh
from megarl.generation.engine_choice import make_engine
from megarl.generation.remote import ControlChannel, open_server
from megarl.images import KEPT_IMAGES
from megarl.trainer.reporter import Reporter
from megarl.trainer.shutdown import Shutdown
from megarl.trainer.startup import RankContext
from megarl.trainer.steps import Steps

logger = logging.getLogger(__name__)


class Trainer:
    """What a training rank holds around the loop: checkpoints, metrics, stop requests and steps."""

    def __init__(self, context: RankContext, mesh: Mesh, revisions: Mapping[str, str]) -> None:
        """Finds the checkpoint to resume from, and begins the run. `revisions` pin the hub's models."""
        self.context, self.mesh = context, mesh
        config, job, rows, resources = context.config, context.job, context.rows, context.resources
        data_digest = rows.train.digest if rows.train else None
        checkpoints = resources.enter_context(Checkpoints(config, context.source, data_digest, mesh))
        is_pending = _prepare_folder(context, checkpoints, revisions) if job.rank == 0 else None
        if not mesh.broadcast(is_pending):
            checkpoints.unreported = None
        reported_steps = checkpoints.step - 1 if checkpoints.unreported else checkpoints.step
        self.reporter = Reporter(config, context.folder, job, context.display, reported_steps)
        resources.callback(self.reporter.close)
        self.stop = context.listen_for_stops()
        self.channel = None
        if config.rollout.ranks:
            self.channel = resources.enter_context(ControlChannel(job, config.rollout.ranks))
        self.steps = Steps(context, self.reporter, checkpoints, self.stop)
        resources.callback(self.steps.abandon)
        self.shutdown = resources.enter_context(Shutdown(context, self.reporter, self.steps))


def serve_trainers(context: RankContext) -> None:
    """Runs the trainers' commands until they finish. Under `rollout.ranks`, this replaces the user's loop."""
    config, replicas, resources = context.config, context.replicas, context.resources
    assert replicas
    reporter = Reporter(config, context.folder, context.job, context.display, steps_done=0)
    resources.callback(reporter.close)
    stop = context.listen_for_stops()
    shutdown = resources.enter_context(Shutdown(context, reporter, steps=None))
    try:
        engine = resources.enter_context(
            closing(make_engine(config, context.source, replicas, context.largest_image))
        )
        server = resources.enter_context(open_server(config, engine, replicas, context.splits(), stop))
        while server and (command := server.next_command()):
            context.watchdog.note_progress()
            if (generated := server.execute(command)) and command.split:
                reporter.trajectories.log(command.step, command.split, generated.trajectories)
    except BaseException as error:
        shutdown.after_failure(error)
        raise
    stop.ignore_requests()


def _prepare_folder(context: RankContext, checkpoints: Checkpoints, revisions: Mapping[str, str]) -> bool:
    """Prepares the run folder on rank 0. Returns whether the checkpoint's evaluation is still pending."""
    config, folder, job, step = context.config, context.folder, context.job, checkpoints.step
    folder.begin(config, 0 if checkpoints.is_branching else step, revisions)
    if context.largest_image:
        folder.claim(KEPT_IMAGES)  # as a whole, since every rank writes to it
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
        return False
    folder.truncate_metrics_from(step)
    return True
