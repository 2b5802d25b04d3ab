"""Saves and restores everything that a recipe's loop carries from step to step."""

import json
import pickle
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor

from megarl.checkpoints.blocks import learner_blocks
from megarl.compat.dist_checkpoint import Block, Reader, WrittenFile, save_blocks
from megarl.distributed import HostGroup
from megarl.errors import RunError, UserError
from megarl.workers.learner import Learner
from megarl.workers.offload import copy_to_host

STATE_FILE, TENSORS, MODEL = "state.json", "tensors", "model"


class Stateful(Protocol):
    """Its state is JSON, and equal on all ranks. A `Learner`'s tensors are saved beside it."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


@dataclass(frozen=True)
class State:
    step: int
    dtype: str
    identity: dict[str, Any]
    parts: dict[str, dict[str, Any]]

    @classmethod
    def read(cls, checkpoint: Path) -> "State":
        return cls(**json.loads((checkpoint / STATE_FILE).read_bytes()))

    def write(self, checkpoint: Path) -> None:
        (checkpoint / STATE_FILE).write_text(json.dumps(asdict(self), indent=1))


class TensorWriter:
    """It copies nothing ahead, so no optimizer may step until `write` returns. Offloading may go on."""

    def __init__(self, checkpoint: Path, parts: Mapping[str, Stateful]) -> None:
        self._folder, self._blocks = checkpoint / TENSORS, _blocks(parts)
        self._memories = [memory for learner in learners(parts).values() for memory in learner.memories]
        self.cancelled = False  # another thread may set this
        self._folder.mkdir(exist_ok=True)

    def write(self, ranks: HostGroup) -> WrittenFile:
        return save_blocks(self._blocks, self._to_host, self._folder, ranks.group)

    def _to_host(self, view: Tensor) -> Tensor:
        if self.cancelled:
            raise RunError("it was interrupted")
        return copy_to_host(self._memories, view)


def restore(checkpoint: Path, parts: Mapping[str, Stateful], ranks: HostGroup) -> None:
    saved = State.read(checkpoint).parts
    if saved.keys() != parts.keys():
        raise UserError(f"{checkpoint} holds {sorted(saved)}, but this recipe has {sorted(parts)}")
    open_tensors(checkpoint).fill(_blocks(parts))
    ranks.barrier()  # slow readers are waited for on the host
    for name, part in parts.items():
        part.load_state_dict(saved[name])


def open_tensors(checkpoint: Path) -> Reader:
    reader = Reader(checkpoint / TENSORS)
    try:
        reader.read_metadata()
    except pickle.UnpicklingError as error:
        raise UserError(f"{checkpoint} is refused: {error}") from error
    return reader


def learners(parts: Mapping[str, Stateful]) -> dict[str, Learner]:
    return {name: part for name, part in parts.items() if isinstance(part, Learner)}


def _blocks(parts: Mapping[str, Stateful]) -> list[Block]:
    return [block for name, learner in learners(parts).items() for block in learner_blocks(name, learner)]
