"""A checkpoint's contents: a small file of state, and the learners' tensors."""

import json
import pickle
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from threading import Event
from typing import Any

from torch import Tensor

from megarl.compat.dist_checkpoint import Reader, TensorSlice, WrittenFile, save_slices
from megarl.distributed.groups import HostGroup
from megarl.errors import RunError, UserError
from megarl.workers.offload import Offloadable, copy_to_host

STATE_FILE, TENSORS, MODEL = "state.json", "tensors", "model"
ADAPTER_FILE = f"{MODEL}/adapter.json"  # a LoRA checkpoint holds only the adapter, and this names its base


@dataclass(frozen=True)
class State:
    """The contents of `state.json`."""

    step: int
    dtype: str
    identity: dict[str, Any]
    parts: dict[str, dict[str, Any]]
    # The step's metrics, if it was saved ahead of its evaluation. A resume then runs the evaluation.
    unreported: dict[str, float] | None = None

    @classmethod
    def read(cls, checkpoint: Path) -> "State":
        return cls(**json.loads((checkpoint / STATE_FILE).read_bytes()))

    def write(self, checkpoint: Path) -> None:
        stored = {name: value for name, value in asdict(self).items() if value is not None}
        (checkpoint / STATE_FILE).write_text(json.dumps(stored, indent=1))


@dataclass(frozen=True, repr=False)
class TensorWriter:
    """Writes live tensors, not copies. No optimizer may step until it is done, but offloading is safe."""

    checkpoint: Path
    slices: Sequence[TensorSlice]
    memories: Sequence[Offloadable]
    cancelled: Event = field(default_factory=Event)  # another thread may set this

    def write(self, ranks: HostGroup) -> WrittenFile:
        return save_slices(self.slices, self._copy_to_host, self.checkpoint / TENSORS, ranks.group)

    def _copy_to_host(self, view: Tensor) -> Tensor:
        if self.cancelled.is_set():
            raise RunError("it was interrupted")
        return copy_to_host(self.memories, view)


def open_tensors(checkpoint: Path) -> Reader:
    reader = Reader(checkpoint / TENSORS)
    try:
        reader.read_metadata()
    except pickle.UnpicklingError as error:
        raise UserError(f"{checkpoint} is refused: {error}") from error
    return reader
