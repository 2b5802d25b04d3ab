"""Finds the checkpoint to resume from, and saves new checkpoints in the background."""

import json
import logging
import operator
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from megarl.checkpoints.folders import (
    begin_checkpoint,
    commit_checkpoint,
    find_checkpoint,
    newest_intact,
    set_aside_after,
)
from megarl.checkpoints.identity import Change, allowed_changes, identify
from megarl.checkpoints.ownership import sync
from megarl.checkpoints.parts import Parts
from megarl.checkpoints.state import ADAPTER_FILE, MODEL, State, TensorWriter
from megarl.config import Config
from megarl.distributed.groups import HostGroup
from megarl.distributed.ranks import Mesh, new_host_group
from megarl.errors import UserError
from megarl.models.pretrained import Pretrained
from megarl.resharding.export import write_description, write_form

logger = logging.getLogger(__name__)

_CANCEL_SECONDS = 10  # to wait for a cancelled write, as other ranks may not have been interrupted
_DEVICE_SECONDS = 30  # for a copy of one number, beyond which the device counts as stuck
_RESCUE_SECONDS = 1800  # for saving the finished steps of a run that has failed


@dataclass(frozen=True)
class Snapshot:
    """The non-tensor state at the end of a step. Only rank 0's is written."""

    step: int
    states: dict[str, Any]  # of the parts
    unreported: dict[str, float] | None = None  # see `State`


class Checkpoints(AbstractContextManager["Checkpoints"]):
    """Resumes and saves a run's checkpoints. The constructor rejects a checkpoint of a different run.

    All ranks call the methods together. A thread writes during the next step, straight from optimizer memory:

    - No optimizer steps, and no other save begins, until the write is done.
    - The thread has its own process group, so its collectives never mix with the run's.
    - It has its own CUDA stream, so it can read while the run's stream is stuck in a collective.
    - The next `wait` raises its error. A run that fails otherwise lets it finish; an interrupt cancels it.
    """

    def __init__(self, config: Config, source: Pretrained, data_digest: str | None, mesh: Mesh) -> None:
        self._config, self._source, self._mesh = config, source, mesh
        self._root = Path(config.run.dir, "checkpoints")
        self.identity = mesh.broadcast(identify(config, source, data_digest) if mesh.rank == 0 else None)
        self._resume_from = newest_intact(self._root, mesh)
        if config.run.init_from and Path(config.run.init_from).resolve().is_relative_to(
            self._root.parent.resolve()
        ):
            raise UserError(
                f"run.init_from: {config.run.init_from} is inside run.dir; give the branch its own folder"
            )
        self.is_branching = bool(config.run.init_from and not self._resume_from)
        if self.is_branching:
            self._resume_from = _find_parent(config, mesh)
        self.seconds = 0.0  # how long the last save took
        self.step = 0  # of the newest checkpoint, which may still be being written
        self.changes: list[Change] = []  # allowed changes since the checkpoint
        self.unreported: dict[str, float] | None = None  # see `State`
        self._writers = HostGroup(new_host_group(range(mesh.size)))
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._stream = torch.cuda.Stream(mesh.device) if mesh.device.type == "cuda" else None
        self._writing: Future[None] | None = None
        self._cancelled = threading.Event()
        if self._resume_from and not config.train.steps:
            raise UserError(
                f"run.dir holds {self._resume_from}, and train.steps=0 evaluates model.path. "
                "Choose another run.dir, and name the checkpoint in model.path"
            )
        if self._resume_from:
            state = State.read(self._resume_from)
            self.changes = allowed_changes(
                state.identity, self.identity, config, self._resume_from, self.is_branching
            )
            if state.step > config.train.steps:
                raise UserError(f"{self._resume_from} is beyond train.steps={config.train.steps}")
            self.step, self.unreported = state.step, None if self.is_branching else state.unreported
            if mesh.rank == 0 and not self.is_branching:
                set_aside_after(self._resume_from)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._thread.shutdown(wait=False)
        if error is None:
            self.wait()
        elif self._writing:
            if interrupted := isinstance(error, KeyboardInterrupt):
                self._cancelled.set()
            with suppress(TimeoutError):
                if failure := self._writing.exception(_CANCEL_SECONDS if interrupted else None):
                    logger.warning(f"the checkpoint of step {self.step} was not saved: {failure}")

    def restore(self, parts: Parts) -> None:
        if self._resume_from:
            parts.restore(self._resume_from, [change.key for change in self.changes], self._mesh)
            verb = "Branching" if self.is_branching else "Resuming"
            logger.info(f"{verb} after step {self.step}, from {self._resume_from}.")

    def save(self, parts: Parts, snapshot: Snapshot) -> None:
        """Starts a save, and returns before the checkpoint is on disk."""
        self.wait()
        self.mark_step()
        finish = self._begin_save(parts, snapshot, self._mesh)
        for learner in parts.learners.values():
            learner.optimizer.wait_for_readers = self.wait
        self.step, self._writing = snapshot.step, self._thread.submit(finish)

    def mark_step(self) -> None:
        """Marks the end of a step: the writer's stream waits for the device work that is queued so far."""
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream())

    def rescue(self, parts: Parts, snapshot: Snapshot | None) -> None:
        """Saves the last finished step of a failed run, on the writer threads alone.

        No optimizer may have stepped since. It saves only if all ranks have a `snapshot` of the same step,
        and raises `TimeoutError` if it gets stuck.
        """
        self._wait_for_thread()

        def save() -> None:
            steps = self._writers.reduce({snapshot and snapshot.step}, operator.or_)
            if snapshot and steps == {snapshot.step}:
                self._begin_save(parts, snapshot, self._writers)()
                self.step = snapshot.step

        self._thread.submit(save).result(_RESCUE_SECONDS)
        if writing := self._writing:
            writing.result()

    def _wait_for_thread(self) -> None:
        if self._stream:
            reader = threading.Thread(target=self._probe_device, daemon=True)
            reader.start()
            reader.join(_DEVICE_SECONDS)
            if reader.is_alive():
                raise TimeoutError(f"the GPU of rank {self._mesh.rank} is stuck in a collective")
        self._thread.submit(self._writers.barrier).result(_RESCUE_SECONDS)

    def _probe_device(self) -> None:
        with torch.cuda.stream(self._stream), suppress(torch.OutOfMemoryError):
            torch.empty(1, device=self._mesh.device).cpu()

    def _begin_save(self, parts: Parts, snapshot: Snapshot, ranks: HostGroup) -> Callable[[], None]:
        """Writes the small files. Returns the rest of the save, for the thread to run."""
        step, dtype, began = snapshot.step, self._config.model.dtype, time.monotonic()
        folder = begin_checkpoint(self._root, step, ranks)
        if self._mesh.rank == 0:
            State(step, dtype, self.identity, snapshot.states, snapshot.unreported).write(folder)
            write_description(self._source, getattr(torch, dtype), folder / MODEL)
            with suppress(FileNotFoundError):
                sync(self._root.with_name("metrics.jsonl"))
        memories = [memory for learner in parts.learners.values() for memory in learner.memories]
        writer = TensorWriter(folder, parts.slices, memories, self._cancelled)

        def finish() -> None:
            if self._mesh.rank == 0 and (adapter := self._source.adapter):
                base = {"base": self._source.address, "digest": self._source.fine_digest}
                sizes = {"rank": adapter.rank, "alpha": adapter.alpha, "gate_up_rank": adapter.gate_up_rank}
                description = {**base, **sizes, "targets": sorted(adapter.targets)}
                (folder / ADAPTER_FILE).write_text(json.dumps(description))
            elif self._mesh.rank == 0:
                write_form(self._source, getattr(torch, dtype), folder / MODEL)
            with torch.cuda.stream(self._stream) if self._stream else nullcontext():
                written = writer.write(self._writers)
            commit_checkpoint(folder, written, self._config.checkpoint.keep, self._writers)
            self.seconds = time.monotonic() - began

        return finish

    def wait(self) -> None:
        """Blocks until the last save is on disk. It needs no other rank's main thread."""
        writing, self._writing = self._writing, None
        if writing:
            writing.result()


def _find_parent(config: Config, ranks: HostGroup) -> Path:
    """The checkpoint of `run.init_from`, which this run only reads."""
    try:
        return find_checkpoint(Path(str(config.run.init_from)), ranks)
    except UserError as error:
        raise UserError(f"run.init_from: {error}") from error
