"""A run's use of checkpoints: finding the one to resume from, and saving new ones."""

import logging
import operator
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from megarl.checkpoints.adapter import describe_adapter
from megarl.checkpoints.folders import (
    begin_checkpoint,
    commit_checkpoint,
    newest_whole,
    set_aside_after,
)
from megarl.checkpoints.identity import Change, allowed_changes, identify
from megarl.checkpoints.ownership import sync
from megarl.checkpoints.parts import Parts
from megarl.checkpoints.state import MODEL, State, TensorWriter
from megarl.config import Config
from megarl.distributed.groups import HostGroup
from megarl.distributed.ranks import Mesh, new_host_group
from megarl.errors import UserError
from megarl.models.pretrained import Pretrained
from megarl.resharding.export import write_description, write_form

logger = logging.getLogger(__name__)

_CANCEL_SECONDS = 10  # other ranks may not have been interrupted
_DEVICE_SECONDS = 30  # for a copy of one number, beyond which the device counts as stuck
_RESCUE_SECONDS = 1800  # for saving the finished steps of a run that has failed


@dataclass(frozen=True)
class Snapshot:
    """What a checkpoint holds beside the tensors, as it was at the end of a step.

    Only rank 0's is written.
    """

    step: int
    states: dict[str, Any]  # of the parts
    unreported: dict[str, float] | None = None  # see `State`


class Checkpoints:
    """All ranks call these methods together. Making one refuses a checkpoint of another run.

    A thread writes the tensors behind the next step, straight from the optimizers' memory:

    - No optimizer steps until that is done, and no other save begins.
    - The thread has a process group to itself, so its collectives never mix with the run's.
    - It has a CUDA stream to itself, so it can read while the run's stream is stuck in a collective.
    - Its failure is raised by the next `wait`. A run that fails for another reason lets it finish,
      and an interrupt cancels it.
    """

    def __init__(self, config: Config, source: Pretrained, data_digest: str | None, mesh: Mesh) -> None:
        self._config, self._source, self._mesh = config, source, mesh
        self._root = Path(config.run.dir, "checkpoints")
        self.identity = mesh.broadcast(identify(config, source, data_digest) if mesh.rank == 0 else None)
        self._found = newest_whole(self._root, mesh)
        self.seconds = 0.0  # that the last save took
        self.step = 0  # of the newest, which may still be being written
        self.changes: list[Change] = []  # since the checkpoint, and allowed
        self.unreported: dict[str, float] | None = None  # see `State`
        self._writers = HostGroup(new_host_group(range(mesh.size)))
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._stream = torch.cuda.Stream(mesh.device) if mesh.device.type == "cuda" else None
        self._writing: Future[None] | None = None
        if self._found and not config.train.steps:
            raise UserError(
                f"run.dir holds {self._found}, and train.steps=0 evaluates model.path. "
                "Choose another run.dir; `megarl export` turns a checkpoint into a model"
            )
        if self._found:
            state = State.read(self._found)
            self.changes = allowed_changes(state.identity, self.identity, config, self._found)
            if state.step > config.train.steps:
                raise UserError(f"{self._found} is beyond train.steps={config.train.steps}")
            self.step, self.unreported = state.step, state.unreported
            if mesh.rank == 0:
                set_aside_after(self._found)

    def __enter__(self) -> "Checkpoints":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._thread.shutdown(wait=False)
        if error is None:
            self.wait()
        elif self._writing:
            interrupted = self._writer.cancelled = isinstance(error, KeyboardInterrupt)
            with suppress(TimeoutError):
                if failure := self._writing.exception(_CANCEL_SECONDS if interrupted else None):
                    logger.warning(f"the checkpoint of step {self.step} was not saved: {failure}")

    def restore(self, parts: Parts) -> None:
        if self._found:
            parts.restore(self._found, [change.key for change in self.changes], self._mesh)
            logger.info(f"Resuming after step {self.step}, from {self._found}.")

    def save(self, parts: Parts, snapshot: Snapshot) -> None:
        """Returns before the checkpoint is on the disk."""
        self.wait()
        self.mark_step()
        finish = self._begin(parts, snapshot, self._mesh)
        for learner in parts.learners.values():
            learner.optimizer.wait_for_readers = self.wait
        self.step, self._writing = snapshot.step, self._thread.submit(finish)

    def mark_step(self) -> None:
        """A step has ended. What is read from now on comes after its work on the device."""
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream())

    def rescue(self, parts: Parts, snapshot: Snapshot | None) -> None:
        """Saves a step after which no optimizer has stepped, without the help of any rank's main thread.

        It saves only if all ranks have a `snapshot` of one step. It raises `TimeoutError` if it gets stuck.
        """
        self._wait_for_thread()

        def save() -> None:
            steps = self._writers.reduce({snapshot and snapshot.step}, operator.or_)
            if snapshot and steps == {snapshot.step}:
                self._begin(parts, snapshot, self._writers)()
                self.step = snapshot.step

        self._thread.submit(save).result(_RESCUE_SECONDS)
        if writing := self._writing:
            writing.result()

    def _wait_for_thread(self) -> None:
        if self._stream:
            reader = threading.Thread(target=self._read_a_number, daemon=True)
            reader.start()
            reader.join(_DEVICE_SECONDS)
            if reader.is_alive():
                raise TimeoutError(f"the GPU of rank {self._mesh.rank} is stuck in a collective")
        self._thread.submit(self._writers.barrier).result(_RESCUE_SECONDS)

    def _read_a_number(self) -> None:
        with torch.cuda.stream(self._stream), suppress(torch.OutOfMemoryError):
            torch.empty(1, device=self._mesh.device).cpu()

    def _begin(self, parts: Parts, snapshot: Snapshot, ranks: HostGroup) -> Callable[[], None]:
        """Writes the small files. Returns the rest of the work, for the thread."""
        step, dtype, began = snapshot.step, self._config.model.dtype, time.monotonic()
        folder = begin_checkpoint(self._root, step, ranks)
        if self._mesh.rank == 0:
            State(step, dtype, self.identity, snapshot.states, snapshot.unreported).write(folder)
            write_description(self._source, getattr(torch, dtype), folder / MODEL)
            with suppress(FileNotFoundError):
                sync(self._root.with_name("metrics.jsonl"))
        memories = [memory for learner in parts.learners.values() for memory in learner.memories]
        self._writer = TensorWriter(folder, parts.slices, memories)

        def finish() -> None:
            if self._mesh.rank == 0 and self._source.adapter:
                describe_adapter(self._source, folder)
            elif self._mesh.rank == 0:
                write_form(self._source, getattr(torch, dtype), folder / MODEL)
            with torch.cuda.stream(self._stream) if self._stream else nullcontext():
                written = self._writer.write(self._writers)
            commit_checkpoint(folder, written, self._config.checkpoint.keep, self._writers)
            self.seconds = time.monotonic() - began

        return finish

    def wait(self) -> None:
        """Until the last save is on the disk. It involves no other rank's main thread."""
        writing, self._writing = self._writing, None
        if writing:
            writing.result()
