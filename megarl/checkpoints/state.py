"""Saves and restores everything that a recipe's loop carries from step to step."""

import json
import pickle
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Protocol

from megarl.checkpoints.blocks import learner_blocks
from megarl.compat.dist_checkpoint import Reader, save_blocks
from megarl.distributed import HostGroup
from megarl.errors import UserError
from megarl.workers.learner import Learner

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


def save_tensors(checkpoint: Path, parts: Mapping[str, Stateful], ranks: HostGroup) -> None:
    (checkpoint / TENSORS).mkdir(exist_ok=True)
    save_blocks(_blocks(parts), checkpoint / TENSORS, ranks.group)


def restore(checkpoint: Path, parts: Mapping[str, Stateful], ranks: HostGroup) -> None:
    saved = State.read(checkpoint).parts
    if saved.keys() != parts.keys():
        raise UserError(f"{checkpoint} holds {sorted(saved)}, but this recipe has {sorted(parts)}")
    open_tensors(checkpoint).fill_blocks(_blocks(parts))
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


def _blocks(parts: Mapping[str, Stateful]) -> dict[str, Any]:
    learners = {name: part for name, part in parts.items() if isinstance(part, Learner)}
    return {key: block for each in learners.items() for key, block in learner_blocks(*each).items()}
