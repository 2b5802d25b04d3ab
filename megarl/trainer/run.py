"""What surrounds a loop. `Run` opens the parts in order, and closes them however the loop ends."""

import logging
import shutil
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, suppress
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, NoReturn, TypeVar

import torch

from megarl.checkpoints.run_folder import RunFolder
from megarl.compat.interpreter_exit import outlive_stuck_threads
from megarl.config import Config
from megarl.data.dataset import CACHE_FILES
from megarl.distributed.groups import check_shared
from megarl.distributed.layout import Layout
from megarl.distributed.limit import JobLimit
from megarl.distributed.startup import open_job, world_size
from megarl.errors import Interrupted, OutOfMemory, StepAbandoned, is_full_disk, is_out_of_memory
from megarl.kernels.selfcheck import check_kernels
from megarl.rollout.store import open_store
from megarl.tracking.progress import Display
from megarl.tracking.trajectories import find_loggers
from megarl.trainer.inputs import open_inputs
from megarl.trainer.launch import exit_now, fail, first_to_fail
from megarl.trainer.link import Link
from megarl.trainer.out_of_memory import BudgetRecord
from megarl.trainer.probe import stop_if_probing
from megarl.trainer.reporter import Reporter
from megarl.trainer.resolve import open_source, repeats_itself, resolve, timid_adapter, uncorrected_staleness
from megarl.trainer.revisions import pin_revisions
from megarl.trainer.shutdown import Shutdown
from megarl.trainer.stopping import StopRequests
from megarl.trainer.watchdog import Watchdog

if TYPE_CHECKING:
    from megarl.checkpoints.parts import Stateful
    from megarl.checkpoints.resuming import Checkpoints
    from megarl.trainer.steps import RolloutSource
    from megarl.workers.actor import Actor

logger = logging.getLogger(__name__)

T = TypeVar("T")


class Run:
    """Entering it checks everything that can be checked before any weights load. For example:

    with megarl.Run(config) as run:
        actor = megarl.Actor(run.source, run.config.model, run.config.train, run.mesh)
        rollouts = megarl.open_rollouts(run, algorithm, actor)
        for step in run.steps(rollouts, actor=actor):
            ...
        run.finish(actor)

    A rank that only generates, under `rollout.ranks`, never runs the block. It serves the others until they
    leave theirs, and then exits.
    """

    def __init__(self, config: Config) -> None:
        stop_if_probing(config)
        config, self._revisions = pin_revisions(config)
        self.source = open_source(config)
        self.config = resolve(config, self.source, world_size(), torch.cuda.is_available())
        self.dir = Path(self.config.run.dir)
        self.folder = RunFolder(self.dir)
        self._resources = ExitStack()
        self._finished = False

    def __enter__(self) -> "Run":
        with self._resources:  # closes what was opened, if opening the rest fails
            if self._open_inputs():
                self._open_outputs()
            else:
                self._only_generate()
            self._resources = self._resources.pop_all()
        self._announce()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        """A step that a stop signal has spoilt ends the block as any stop does, with no exception."""
        if isinstance(error, StepAbandoned):
            with self._resources:
                self._steps.stop_for(error)
            return isinstance(error, Interrupted)
        with self._resources:
            if error:
                self._save_after(error)
                self._resources.pop_all().__exit__(kind, error, traceback)
            elif not (self._finished or self.stopped):
                self._leave_unfinished()
        return False

    def _save_after(self, error: BaseException) -> None:
        if isinstance(error, OutOfMemory) or is_out_of_memory(error):
            self._shutdown.end_for_memory(error)
        first_to_fail()  # decided now, because cleaning up can make other ranks fail too
        if isinstance(error, Exception) and not (
            is_full_disk(error) or self._watchdog.has_lost_a_rank(error)
        ):
            self._shutdown.save_finished_steps()

    @property
    def stopped(self) -> bool:
        """On request, before its last step."""
        return self._steps.stopped

    def own(self, resource: AbstractContextManager[T]) -> T:
        """Enters `resource`, and leaves it when the run ends."""
        return self._resources.enter_context(resource)

    def steps(self, rollouts: "RolloutSource", **parts: "Stateful | None") -> Iterator[int]:
        """Counts from 1, or on from the newest checkpoint, which holds `rollouts` and `parts`.

        Between steps it evaluates, writes the metrics, saves, and ends early if asked to. A loop may
        leave with `break`, on all ranks alike. That step then counts as the last.
        """
        return self._steps.count(rollouts, parts)

    def log(self, metrics: Mapping[str, float]) -> None:
        """Adds to this step's metrics. Rank 0's are the ones written."""
        self.reporter.log(metrics)

    def finish(self, actor: "Actor") -> None:
        """Unless the run was stopped, writes the model to `hf/` and marks the run as finished."""
        from megarl.checkpoints.models import publish_model

        if self.stopped:
            return
        self._steps.settle()
        if not self._steps.started:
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
        self._stop.finishing()
        self.reporter.display.doing("writing the model")
        step = self._steps.done
        is_new = self._steps.has_trained or self.folder.step_of("hf") != step
        publish_model(self.folder, "hf", actor, step, self.config.rollout.bucket_mb, keeps_old=is_new)
        self._mark_finished(f"The model is in {self.dir / 'hf'}, beside its metrics and trajectories.")

    def _mark_finished(self, message: str) -> None:
        self.mesh.barrier()
        self._finished = True
        if self.mesh.rank == 0:
            self.folder.set_status("finished")
            logger.info(f"Finished. {message}")

    def _open_inputs(self) -> bool:
        """Returns whether this rank trains."""
        config, world = self.config, world_size()
        self.inputs = self.own(open_inputs(config, self.source))
        self.job = job = self.own(open_job(world))
        trainers = world - config.rollout.ranks
        if mesh := job.trainers(Layout.of(config.parallel, trainers)):
            self.mesh = mesh
        generating = range(trainers if config.rollout.ranks else 0, world)
        self.replicas = job.replicas(generating, config.rollout.tp) if config.generates else None
        self._display = self.own(Display(config.train.steps, visible=job.rank == 0))
        self._watchdog = self.own(Watchdog(job, config.run, self._abort))
        if config.reward.max_concurrency and job.size > 1:
            self.inputs.share_limit(JobLimit(job, "reward", config.reward.max_concurrency))
        check_kernels(job.device, getattr(torch, config.model.dtype))
        if job.rank == 0:
            self.own(self.folder.locked())
            for name in (f".data/{split}/{each}" for split in self.inputs.entries for each in CACHE_FILES):
                self.folder.claim(name, is_lasting=True)
            self.inputs.check_rows(self.dir / ".data")
            self.inputs.check_teacher()
            find_loggers(config.log)
        self.inputs.share_teacher_stops(job)
        check_shared(self.dir, "run.dir", job)
        self.inputs.use_rows(self.dir / ".data")
        self.store = self.own(open_store(config.rollout.store, self.dir, job, mesh))
        return mesh is not None

    def _only_generate(self) -> NoReturn:
        from megarl.trainer.split import serve

        self.reporter = self.own(closing(Reporter(self.config, self.folder, self.job, self._display, 0)))
        self._open_stop_requests()
        record = BudgetRecord(self.config, self.folder, self.job)
        self._shutdown = self.own(Shutdown(self.job, record, None, self._exit_quietly))
        try:
            serve(self, Link(self.job, self.config.rollout.ranks, self._stop), self._watchdog)
        except BaseException as error:
            self._save_after(error)
            raise
        self._stop.finishing()
        self._resources.close()
        if self.config.env.cls:
            outlive_stuck_threads()
        raise SystemExit(0)

    def _open_stop_requests(self) -> None:
        self.job.barrier()
        self._stop = self.own(StopRequests(self.config.run, self.folder, self.job))

    def _open_outputs(self) -> None:
        # These load Megatron, which `megarl check` must do without.
        from megarl.checkpoints.best import BestModel
        from megarl.checkpoints.identity import measurement
        from megarl.checkpoints.resuming import Checkpoints
        from megarl.trainer.steps import Steps

        config, job, rows = self.config, self.job, self.inputs.train
        checkpoints = self.own(Checkpoints(config, self.source, rows.digest if rows else None, self.mesh))
        checkpoints.unreported = self.mesh.broadcast(
            self._begin_in_folder(checkpoints) if job.rank == 0 else None
        )
        reported = checkpoints.step - bool(checkpoints.unreported)
        self.reporter = self.own(closing(Reporter(config, self.folder, job, self._display, reported)))
        self._open_stop_requests()
        self.link = self.own(Link(job, config.rollout.ranks, self._stop)) if config.rollout.ranks else None
        record = BudgetRecord(config, self.folder, job)
        best = None
        if config.checkpoint.best and config.train.steps:
            held_out = self.inputs.eval.digest if self.inputs.eval else None
            best = BestModel(
                config, self.mesh, self.folder, measurement(config, checkpoints.identity, held_out)
            )
        self._steps = Steps(
            config,
            self.mesh,
            self.folder,
            best,
            self.reporter,
            checkpoints,
            self._stop,
            self._watchdog,
            record,
            self.inputs.longest_prompt,
        )
        self._resources.callback(self._steps.abandon)
        self._shutdown = self.own(Shutdown(job, record, self._steps, self._exit_quietly))

    def _begin_in_folder(self, checkpoints: "Checkpoints") -> dict[str, float] | None:
        """On rank 0. Returns the metrics of the checkpoint's step, if its evaluation is yet to be made."""
        config, step = self.config, checkpoints.step
        self.folder.begin(config, step, self._revisions)
        for change in checkpoints.changes:
            self.folder.record_change(step + 1, change.key, change.before, change.after)
            logger.info(
                f"From step {step + 1} on, {change.key} changes from {change.before!r} to {change.after!r}."
            )
        if config.generates and config.rollout.engine == "sglang":
            first = self.job.size - config.rollout.ranks if config.rollout.ranks else 0
            for rank in range(first, self.job.size):
                if (rank - first) % config.rollout.tp == 0 or self.job.nodes[rank] != self.job.nodes[
                    rank - 1
                ]:
                    self.folder.claim(f"logs/sglang-{rank}.log")
                    self.folder.claim(f"logs/sglang-{rank}/config.json")
        if not checkpoints.unreported or self.folder.has_evaluation_of(step):
            return None
        self.folder.forget_metrics_of(step)
        return checkpoints.unreported

    def _announce(self) -> None:
        config, layout = self.config, self.mesh.layout
        engine = "replaying saved rollouts" if config.rollout.replay else f"{config.rollout.engine} engine"
        engine = "supervised" if config.sft.enabled else engine
        if config.rollout.ranks:
            engine += f" on {config.rollout.ranks} more of the ranks"
        logger.info(
            f"{config.model.path} in {config.model.dtype} on {self.mesh.device.type}, "
            f"TP {layout.tp} x PP {layout.pp} x CP {layout.cp} x DP {layout.dp}, {engine}. Output: {self.dir}"
        )
        for line in self.inputs.describe():
            logger.info(line)
        for problem in filter(
            None, (repeats_itself(config), uncorrected_staleness(config), timid_adapter(config))
        ):
            self._warn(problem)

    def _leave_unfinished(self) -> None:
        self._steps.settle()
        self._warn(f"the loop did not call run.finish, so no model was written to {self.dir / 'hf'}")
        if self.mesh.rank == 0:
            self.folder.set_status("stopped")

    def _warn(self, message: str) -> None:
        if self.mesh.rank == 0:
            logger.warning(message)

    def _abort(self, problem: str) -> None:
        """From the watchdog's thread. Servers and graders end with this process."""
        first_to_fail()
        self._remove_traces()
        fail(f"error: {problem}", 1)

    def _exit_quietly(self) -> NoReturn:
        """From any thread, once rank 0 has said why."""
        try:
            self._remove_traces()
            self.reporter.close()
            self._display.__exit__(None, None, None)
        finally:
            exit_now(1)

    def _remove_traces(self) -> None:
        with suppress(AttributeError):  # the run may not have got so far
            shutil.rmtree(self.store.root, ignore_errors=True)
            self._stop.retract()
