"""`Run`, the context in which a training loop runs."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from megarl.checkpoints.run_folder import RunFolder
from megarl.compat.interpreter_exit import outlive_stuck_threads
from megarl.config import Config
from megarl.distributed.ranks import Mesh
from megarl.distributed.startup import world_size
from megarl.errors import Interrupted, StepAbandoned, UserError
from megarl.trainer.inputs import open_source
from megarl.trainer.resolve import WARNINGS, pin_revisions, resolve
from megarl.trainer.script_config import stop_if_only_reading_config
from megarl.trainer.startup import RankContext

# These load Megatron, which `megarl check` must not need. So they are imported where they are used.
if TYPE_CHECKING:
    from megarl.checkpoints.parts import Stateful
    from megarl.trainer.roles import Trainer
    from megarl.trainer.steps import Rollouts
    from megarl.workers.trainee import Trainee

logger = logging.getLogger(__name__)


class Run:
    """A training run: its process groups, inputs and outputs, and the work between the loop's steps.

    Entering it checks everything that can be checked before any weights load. For example:

        with megarl.Run(config) as run:
            actor = megarl.Actor(run.source, run.config.model, run.config.train, run.mesh)
            rollouts = megarl.open_rollouts(run, algorithm, actor)
            for step in run.steps(rollouts, actor=actor):
                ...
            run.finish(actor)

    `config` has every `auto` resolved, `source` is the checkpoint that the run starts from, and `dir` is the
    run folder. A rank that only generates, under `rollout.ranks`, never runs the block. It serves the
    trainers until they leave theirs, and then exits.
    """

    def __init__(self, config: Config) -> None:
        stop_if_only_reading_config(config)
        config, self._revisions = pin_revisions(config)
        self.source = open_source(config)
        self.config = resolve(config, self.source, world_size(), torch.cuda.is_available())
        self.dir = Path(self.config.run.dir)
        self._trainer: Trainer | None = None
        self._is_finished = False

    def __enter__(self) -> "Run":
        from megarl.trainer.roles import Trainer, serve_trainers

        with ExitStack() as on_failure:
            resources = on_failure.enter_context(ExitStack())
            context = RankContext(self.config, self.source, RunFolder(self.dir), resources)
            if context.mesh:
                self._trainer = Trainer(context, context.mesh, self._revisions)
                self._log_setup()
                on_failure.pop_all()
                return self
            serve_trainers(context)
        if self.config.env.cls:
            outlive_stuck_threads()
        raise SystemExit(0)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        """Closes the run. A step that a stop signal has interrupted ends the block without an exception."""
        trainer = self._opened
        with trainer.context.resources as resources:
            if isinstance(error, StepAbandoned):
                trainer.steps.stop_after_error(error)
            elif error:
                trainer.shutdown.after_failure(error)
                resources.pop_all().__exit__(type(error), error, error.__traceback__)
            elif not (self._is_finished or self.stopped):
                self._leave_unfinished()
        return isinstance(error, Interrupted)

    @property
    def mesh(self) -> Mesh:
        """The ranks that train."""
        return self._opened.mesh

    @property
    def stopped(self) -> bool:
        """Whether the run has stopped on request, before its last step."""
        return self._opened.steps.stopped

    def steps(self, rollouts: "Rollouts", **parts: "Stateful | None") -> Iterator[int]:
        """Yields step numbers, from 1 or after the newest checkpoint, which restores `rollouts` and `parts`.

        Between steps it evaluates, writes the metrics, saves, and stops early on request. A loop may `break`,
        if all ranks do. That step then counts as the last.
        """
        return self._opened.steps.count(rollouts, parts)

    def log(self, metrics: Mapping[str, float]) -> None:
        """Adds to this step's metrics. Only rank 0's are written."""
        self._opened.reporter.log(metrics)

    def finish(self, actor: "Trainee") -> None:
        """Unless the run was stopped, writes the model to `hf/` and marks the run as finished."""
        from megarl.checkpoints.models import publish_model

        if self.stopped:
            return
        trainer, steps, folder = self._opened, self._opened.steps, self._opened.context.folder
        steps.flush()
        if not steps.started:
            self._warn(
                "the loop did not use run.steps, so it had no schedule, metrics, evaluation or checkpoints"
            )
        if not self.config.train.steps:
            self._mark_finished(f"The evaluation's metrics and trajectories are in {self.dir}.")
            return
        if actor.optimizer.steps == 0:
            self._warn(
                "the actor has taken no optimizer step, so the model is the one that the run began with"
            )
        trainer.stop.ignore_requests()
        trainer.reporter.display.doing("writing the model")
        is_new = steps.has_trained or folder.step_of("hf") != steps.done
        publish_model(folder, "hf", actor, steps.done, self.config.rollout.bucket_mb, keeps_old=is_new)
        self._mark_finished(f"The model is in {self.dir / 'hf'}, beside its metrics and trajectories.")

    @property
    def _opened(self) -> "Trainer":
        if self._trainer is None:
            raise UserError("this run is not open yet: use it inside `with megarl.Run(config) as run:`")
        return self._trainer

    def _log_setup(self) -> None:
        config, layout, context = self.config, self.mesh.layout, self._opened.context
        engine = "replaying saved rollouts" if config.rollout.replay else f"{config.rollout.engine} engine"
        if config.is_supervised:
            engine = "supervised"
        if config.rollout.ranks:
            engine += f" on {config.rollout.ranks} more of the ranks"
        logger.info(
            f"{config.model.path} in {config.model.dtype} on {self.mesh.device.type}, "
            f"TP {layout.tp} x PP {layout.pp} x CP {layout.cp} x DP {layout.dp}, {engine}. Output: {self.dir}"
        )
        for line in context.inputs.describe(context.rows):
            logger.info(line)
        for warning in WARNINGS:
            if problem := warning(config):
                self._warn(problem)

    def _mark_finished(self, message: str) -> None:
        self.mesh.barrier()
        self._is_finished = True
        if self.mesh.rank == 0:
            self._opened.context.folder.set_status("finished")
            logger.info(f"Finished. {message}")

    def _leave_unfinished(self) -> None:
        self._opened.steps.flush()
        self._warn(f"the loop did not call run.finish, so no model was written to {self.dir / 'hf'}")
        if self.mesh.rank == 0:
            self._opened.context.folder.set_status("stopped")

    def _warn(self, message: str) -> None:
        if self.mesh.rank == 0:
            logger.warning(message)


def trainer_of(run: Run) -> "Trainer":
    """The internals of an open run, for `open_rollouts` and `open_conversations`."""
    return run._opened


def end_without_model(run: Run, message: str) -> None:
    """Marks a run as finished that was not meant to train, as that of `megarl compare`."""
    run._mark_finished(message)
