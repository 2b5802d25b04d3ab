"""A run's use of checkpoints: finding the one to resume from, and saving new ones."""

import logging
import random
import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch

from megarl.checkpoints.folders import (
    begin_checkpoint,
    commit_checkpoint,
    newest_whole,
    set_aside_after,
    sync,
)
from megarl.checkpoints.identity import check_identity, identify
from megarl.checkpoints.state import MODEL, State, Stateful, TensorWriter, learners, restore
from megarl.config import Config
from megarl.data.order import derive_seed
from megarl.distributed import Mesh
from megarl.errors import UserError
from megarl.models.pretrained import Pretrained
from megarl.resharding.export import write_description

logger = logging.getLogger(__name__)

_CANCEL_SECONDS = 10  # other ranks may not have been interrupted


class Checkpoints:
    """All ranks call these methods together. Making one refuses a checkpoint of another run.

    A thread writes the tensors behind the next step, straight from the optimizers' memory:

    - No optimizer steps until that is done, and no other save begins.
    - The thread has a process group to itself, so its collectives never mix with the run's.
    - Its failure is raised by the next `wait`. A run that fails for another reason lets it finish,
      and an interrupt cancels it.
    """

    def __init__(self, config: Config, source: Pretrained, data_digest: str | None, mesh: Mesh) -> None:
        self._config, self._source, self._mesh = config, source, mesh
        self._root = Path(config.run.dir, "checkpoints")
        self._identity = mesh.broadcast(identify(config, source, data_digest) if mesh.rank == 0 else None)
        self._found = newest_whole(self._root, mesh)
        self.seconds = 0.0  # that the last save took
        self.step = 0  # of the newest, which may still be being written
        self._writers, self._thread = mesh.split(mesh.size), ThreadPoolExecutor(1, "checkpoint")
        self._writing: Future[None] | None = None
        if self._found:
            state = State.read(self._found)
            check_identity(state.identity, self._identity, self._found)
            if state.step > config.train.steps:
                raise UserError(f"{self._found} is beyond train.steps={config.train.steps}")
            self.step = state.step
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

    def restore(self, parts: Mapping[str, Stateful]) -> None:
        if self._found:
            restore(self._found, parts, self._mesh)
            logger.info(f"Resuming after step {self.step}, from {self._found}.")

    def save(self, step: int, parts: Mapping[str, Stateful]) -> None:
        """Returns before the checkpoint is on the disk."""
        self.wait()
        dtype, began = self._config.model.dtype, time.monotonic()
        folder = begin_checkpoint(self._root, step, self._mesh)
        if self._mesh.rank == 0:
            states = {name: part.state_dict() for name, part in parts.items()}
            State(step, dtype, self._identity, states).write(folder)
            write_description(self._source, getattr(torch, dtype), folder / MODEL)
            sync(self._root.with_name("metrics.jsonl"))
        self._writer = TensorWriter(folder, parts)
        for learner in learners(parts).values():
            learner.optimizer.wait_for_readers = self.wait

        def finish() -> None:
            written = self._writer.write(self._writers)
            commit_checkpoint(folder, written, self._config.checkpoint.keep, self._writers)
            self.seconds = time.monotonic() - began

        self.step, self._writing = step, self._thread.submit(finish)

    def wait(self) -> None:
        """Until the last save is on the disk. It involves no other rank's main thread."""
        writing, self._writing = self._writing, None
        if writing:
            writing.result()


def seed_step(seed: int, step: int) -> None:
    """megarl draws nothing from the global generators, but a plug-in may. So they need no saving."""
    derived = derive_seed(seed, "step", step) % 2**32
    random.seed(derived)
    np.random.seed(derived)
    torch.manual_seed(derived)
