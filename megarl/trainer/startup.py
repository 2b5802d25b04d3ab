"""The start-up that every rank of a job goes through, whether it trains, generates or does both."""

import shutil
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NoReturn

import torch

from megarl.checkpoints.run_folder import RunFolder
from megarl.config import Config
from megarl.data.dataset import CACHE_FILES
from megarl.distributed.groups import check_shared
from megarl.distributed.layout import Layout
from megarl.distributed.startup import open_job, world_size
from megarl.generation.group_runner import DataSplits
from megarl.kernels.selfcheck import check_kernels
from megarl.models.pretrained import Pretrained
from megarl.rollout.store import open_store
from megarl.tracking.progress import Display
from megarl.tracking.trackers import find_trackers
from megarl.tracking.trajectories import find_loggers
from megarl.trainer.inputs import open_inputs
from megarl.trainer.launch import fail, first_to_fail
from megarl.trainer.out_of_memory import BudgetRecord
from megarl.trainer.rows import RunRows, data_entries, suite_cache
from megarl.trainer.stopping import StopRequests
from megarl.trainer.watchdog import Watchdog


class RankContext:
    """The job's process groups, and the run's inputs and files, as one rank holds them.

    Creating it joins the job, and checks all that can be checked before any weights load.
    """

    def __init__(self, config: Config, source: Pretrained, folder: RunFolder, resources: ExitStack) -> None:
        """Everything that the rank opens goes into `resources`, which closes when the run ends."""
        self.config, self.source, self.folder, self.resources = config, source, folder, resources
        # These run if another thread ends the process, while the main thread is stuck and cannot close
        # `resources`. Engines and graders end with this process by themselves.
        self.exit_cleanups: list[Callable[[], None]] = []
        world, cache = world_size(), folder.path / ".data"
        self.inputs = resources.enter_context(open_inputs(config, source))
        self.job = job = resources.enter_context(open_job(world))
        trainers = world - config.rollout.ranks
        self.mesh = job.trainers(Layout.of(config.parallel, trainers))  # None unless this rank trains
        generating = range(trainers if config.rollout.ranks else 0, world)
        self.replicas = job.replicas(generating, config.rollout.tp) if config.generates else None
        self.display = resources.enter_context(Display(config.train.steps, job.rank == 0, config.log.console))
        abort = partial(_abort, self.exit_cleanups)
        self.watchdog = resources.enter_context(Watchdog(job, config.run, abort))
        check_kernels(job.device, getattr(torch, config.model.dtype))
        stops: list[int] = []  # a remote teacher's stop tokens
        if job.rank == 0:
            resources.enter_context(folder.locked())
            suites = [f"{suite_cache(Path(), name)}/eval" for name in config.eval.suites]
            for split in (*data_entries(config), *suites):
                for name in CACHE_FILES:
                    folder.claim(f"{cache.name}/{split}/{name}", is_lasting=True)
            self.inputs.check_rows(cache)
            stops = self.inputs.check_teacher()
            find_loggers(config.log)
            find_trackers(config.log)
        self._teacher_stops = job.broadcast(stops) if self.inputs.teacher else stops
        check_shared(folder.path, "run.dir", job)
        self.rows = RunRows.open(config, cache)
        self.largest_image = self.rows.largest_image(source.vision)  # in tokens; 0 in a run on text alone
        datasets = self.rows.datasets
        uses_tools = config.is_interactive or any(data.has_tools for data in datasets)
        roles = {role for data in datasets for role in data.roles}
        roles |= {"system", "developer"} if config.is_interactive else set()
        source.tokenizer_files.preamble = self.inputs.chat.export_preamble(uses_tools, roles)
        self.store = resources.enter_context(open_store(config.rollout.store, folder.path, job, self.mesh))
        self.exit_cleanups.append(partial(shutil.rmtree, self.store.root, ignore_errors=True))
        self.budget_record = BudgetRecord(config, folder, job)

    def splits(self) -> DataSplits:
        return self.inputs.splits(self.rows, self.replicas, self._teacher_stops)

    def listen_for_stops(self) -> StopRequests:
        """Installs the stop handlers. All ranks call this together, once the run folder is prepared."""
        self.job.barrier()
        stop = self.resources.enter_context(StopRequests(self.config.run, self.folder, self.job))
        self.exit_cleanups.append(stop.clear_stopped_status)
        return stop


def _abort(cleanups: Sequence[Callable[[], None]], problem: str) -> NoReturn:
    """Cleans up, prints `problem` and exits, from any thread."""
    first_to_fail()
    for cleanup in cleanups:
        cleanup()
    fail(f"error: {problem}", 1)
