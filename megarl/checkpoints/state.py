"""Saves and restores everything that a recipe's loop carries from step to step."""

import json
import pickle
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from megarl.checkpoints.blocks import learner_blocks
from megarl.compat.dist_checkpoint import Block, Reader, WrittenFile, save_blocks
from megarl.distributed import HostGroup
from megarl.errors import UserError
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


def tensor_writer(checkpoint: Path, parts: Mapping[str, Stateful]) -> Callable[[HostGroup], WrittenFile]:
    """The result copies nothing ahead, so no optimizer may step until it returns. Offloading may go on."""
    (checkpoint / TENSORS).mkdir(exist_ok=True)
    blocks = _blocks(parts)
    memories = [memory for learner in learners(parts).values() for memory in learner.memories]
    return lambda ranks: save_blocks(
        blocks, partial(copy_to_host, memories), checkpoint / TENSORS, ranks.group
    )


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
