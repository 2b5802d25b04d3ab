"""The start-up that every rank of a job goes through, whether it trains, generates or does both."""

import shutil
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import NoReturn

import torch

from megarl.checkpoints.run_folder import RunFolder
from megarl.config import Config
from megarl.data.dataset import CACHE_FILES
from megarl.distributed.groups import check_shared
from megarl.distributed.layout import Layout
from megarl.distributed.ranks import Job, Mesh, Replicas
from megarl.distributed.startup import open_job, world_size
from megarl.generation.splits import DataSplits
from megarl.kernels.selfcheck import check_kernels
from megarl.models.pretrained import Pretrained
from megarl.rollout.store import SampleStore, open_store
from megarl.tracking.progress import Display
from megarl.tracking.trajectories import find_loggers
from megarl.trainer.inputs import Inputs, open_inputs
from megarl.trainer.launch import exit_now, fail, first_to_fail
from megarl.trainer.reporter import Reporter
from megarl.trainer.rows import RunRows, data_entries
from megarl.trainer.stopping import StopRequests
from megarl.trainer.watchdog import Watchdog


class HardExit:
    """Ends the process from any thread, while the main thread may be stuck and cannot close the run.

    Engines and graders end with this process by themselves.
    """

    def __init__(self) -> None:
        self._cleanups: list[Callable[[], None]] = []

    def before_exit(self, cleanup: Callable[[], None]) -> None:
        self._cleanups.append(cleanup)

    def abort(self, problem: str) -> NoReturn:
        """Cleans up, prints `problem` and exits."""
        first_to_fail()
        self._clean_up()
        fail(f"error: {problem}", 1)

    def exit_quietly(self, reporter: Reporter) -> NoReturn:
        """Cleans up and exits with no message, because rank 0 has printed one."""
        try:
            self._clean_up()
            reporter.close()
            reporter.display.__exit__(None, None, None)
        finally:
            exit_now(1)

    def _clean_up(self) -> None:
        for cleanup in self._cleanups:
            cleanup()


@dataclass(frozen=True)
class RankContext:
    """The job's process groups, and the run's inputs and files, as one rank holds them."""

    config: Config
    source: Pretrained
    folder: RunFolder
    inputs: Inputs
    rows: RunRows
    teacher_stops: Sequence[int]  # of a remote teacher
    job: Job
    mesh: Mesh | None  # if this rank trains
    replicas: Replicas | None  # if this rank generates
    store: SampleStore
    display: Display
    watchdog: Watchdog
    hard_exit: HardExit

    def splits(self) -> DataSplits:
        return self.inputs.splits(self.rows, self.replicas, self.teacher_stops)

    def listen_for_stops(self, resources: ExitStack) -> StopRequests:
        """Installs the stop handlers. All ranks call this together, once the run folder is prepared."""
        self.job.barrier()
        stop = resources.enter_context(StopRequests(self.config.run, self.folder, self.job))
        self.hard_exit.before_exit(stop.clear_stopped_status)
        return stop


def open_rank(config: Config, source: Pretrained, folder: RunFolder, resources: ExitStack) -> RankContext:
    """Joins the job, and checks all that can be checked before any weights load."""
    world, cache, hard_exit = world_size(), folder.path / ".data", HardExit()
    inputs = resources.enter_context(open_inputs(config, source))
    job = resources.enter_context(open_job(world))
    trainers = world - config.rollout.ranks
    mesh = job.trainers(Layout.of(config.parallel, trainers))
    generating = range(trainers if config.rollout.ranks else 0, world)
    replicas = job.replicas(generating, config.rollout.tp) if config.generates else None
    display = resources.enter_context(Display(config.train.steps, visible=job.rank == 0))
    watchdog = resources.enter_context(Watchdog(job, config.run, hard_exit.abort))
    check_kernels(job.device, getattr(torch, config.model.dtype))
    stops: list[int] = []  # a remote teacher's stop tokens
    if job.rank == 0:
        resources.enter_context(folder.locked())
        for split in data_entries(config):
            for name in CACHE_FILES:
                folder.claim(f"{cache.name}/{split}/{name}", is_lasting=True)
        inputs.check_rows(cache)
        stops = inputs.check_teacher()
        find_loggers(config.log)
    if inputs.teacher:
        stops = job.broadcast(stops)
    check_shared(folder.path, "run.dir", job)
    rows = RunRows.open(config, cache)
    datasets = [data for data in (rows.train, rows.eval) if data]
    uses_tools = config.is_interactive or any(data.has_tools for data in datasets)
    roles = {role for data in datasets for role in data.roles}
    roles |= {"system", "developer"} if config.is_interactive else set()
    source.tokenizer_files.export_with(inputs.chat.export_preamble(uses_tools, roles))
    store = resources.enter_context(open_store(config.rollout.store, folder.path, job, mesh))
    hard_exit.before_exit(partial(shutil.rmtree, store.root, ignore_errors=True))
    return RankContext(
        config, source, folder, inputs, rows, stops, job, mesh, replicas, store, display, watchdog, hard_exit
    )
