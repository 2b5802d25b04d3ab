"""A run's use of checkpoints: finding the one to resume from, and saving new ones."""

import logging
import random
import time
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch

from megarl.checkpoints.folders import new_checkpoint, newest_whole, set_aside_after, sync
from megarl.checkpoints.identity import check_identity, identify
from megarl.checkpoints.state import MODEL, State, Stateful, restore, save_tensors
from megarl.config import Config
from megarl.data.order import derive_seed
from megarl.distributed import Mesh
from megarl.errors import UserError
from megarl.models.pretrained import Pretrained
from megarl.resharding.export import write_description

logger = logging.getLogger(__name__)


class Checkpoints:
    """All ranks call these methods together. Making one refuses a checkpoint of another run."""

    def __init__(self, config: Config, source: Pretrained, data_digest: str | None, mesh: Mesh) -> None:
        self._config, self._source, self._mesh = config, source, mesh
        self._root = Path(config.run.dir, "checkpoints")
        self._identity = mesh.broadcast(identify(config, source, data_digest) if mesh.rank == 0 else None)
        self._found = newest_whole(self._root, mesh)
        self.seconds = 0.0  # that the last save took
        self.step = 0  # of the newest
        if self._found:
            state = State.read(self._found)
            check_identity(state.identity, self._identity, self._found)
            if state.step > config.train.steps:
                raise UserError(f"{self._found} is beyond train.steps={config.train.steps}")
            self.step = state.step
            if mesh.rank == 0:
                set_aside_after(self._found)

    def restore(self, parts: Mapping[str, Stateful]) -> None:
        if self._found:
            restore(self._found, parts, self._mesh)
            logger.info(f"Resuming after step {self.step}, from {self._found}.")

    def save(self, step: int, parts: Mapping[str, Stateful]) -> None:
        dtype, began = self._config.model.dtype, time.monotonic()
        with new_checkpoint(self._root, step, self._config.checkpoint.keep, self._mesh) as folder:
            if self._mesh.rank == 0:
                State(step, dtype, self._identity, {n: part.state_dict() for n, part in parts.items()}).write(
                    folder
                )
                write_description(self._source, getattr(torch, dtype), folder / MODEL)
                sync(self._root.with_name("metrics.jsonl"))
            save_tensors(folder, parts, self._mesh)
        self.step, self.seconds = step, time.monotonic() - began


def seed_step(seed: int, step: int) -> None:
    """megarl draws nothing from the global generators, but a plug-in may. So they need no saving."""
    derived = derive_seed(seed, "step", step) % 2**32
    random.seed(derived)
    np.random.seed(derived)
    torch.manual_seed(derived)
