"""The stateful objects that a training loop carries from step to step, and that a checkpoint saves."""

import json
import logging
from collections.abc import Collection, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from megarl.checkpoints.slices import learner_slices
from megarl.checkpoints.state import State, open_tensors
from megarl.compat.dist_checkpoint import TensorSlice
from megarl.distributed.groups import HostGroup
from megarl.errors import UserError
from megarl.workers.learner import Learner

logger = logging.getLogger(__name__)

_PAIRS, _TUPLE = "megarl.pairs", "megarl.tuple"


@runtime_checkable
class Stateful(Protocol):
    """An object with JSON state that is equal on all ranks. A `Learner`'s tensors are saved beside it.

    It may list configuration keys in `restarts_with`. If a resume changes one, its state is not loaded.
    """

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class Parts:
    """A loop's `Stateful` objects by name, which are saved and restored together."""

    def __init__(self, named: Mapping[str, Stateful], optional: Collection[str] = ()) -> None:
        """A checkpoint must hold every learner that is not `optional`."""
        self._named, self._optional = named, optional
        self.learners = {name: part for name, part in named.items() if isinstance(part, Learner)}
        for name, part in named.items():
            if not isinstance(part, Stateful):
                raise UserError(f"run.steps cannot save {name}: it needs state_dict() and load_state_dict()")

    @cached_property
    def slices(self) -> list[TensorSlice]:
        """Views of the learners' tensors. The first access must happen while those are on the device."""
        for learner in self.learners.values():
            learner.mesh.claim_device()
        return [view for name, learner in self.learners.items() for view in learner_slices(name, learner)]

    def states(self) -> dict[str, Any]:
        return {name: _as_json(name, part.state_dict()) for name, part in self._named.items()}

    def restore(self, checkpoint: Path, changed_keys: Collection[str], ranks: HostGroup) -> None:
        saved = State.read(checkpoint).parts
        missing = self.learners.keys() - saved.keys() - set(self._optional)
        dropped = {"data_sampler"} if "data.sampler" in changed_keys else set()
        if missing or saved.keys() - self._named.keys() - dropped:
            raise UserError(f"{checkpoint} holds {sorted(saved)}, but this loop has {sorted(self._named)}")
        open_tensors(checkpoint).fill([view for view in self.slices if view.key.partition("/")[0] in saved])
        ranks.barrier()  # wait for slow readers on the host, not in a device collective
        for name, part in self._named.items():
            if name not in saved:
                if ranks.rank == 0:
                    logger.warning(f"{checkpoint} has no state for {name}, which starts afresh")
            elif set(changed_keys).isdisjoint(getattr(part, "restarts_with", ())):
                part.load_state_dict(json.loads(json.dumps(saved[name]), object_hook=_untag_type))


def _as_json(name: str, state: object) -> Any:
    try:
        return json.loads(json.dumps(_tag_types(state)))
    except (TypeError, ValueError, RecursionError) as error:
        raise UserError(f"run.steps cannot save {name}: its state must be JSON ({error})") from error


def _tag_types(state: object) -> object:
    """Tags tuples and dicts with non-string keys, which JSON would turn into lists and string keys."""
    if isinstance(state, dict) and all(isinstance(key, str) for key in state):
        return {key: _tag_types(value) for key, value in state.items()}
    if isinstance(state, dict):
        return {_PAIRS: [[_tag_types(key), _tag_types(value)] for key, value in state.items()]}
    if isinstance(state, tuple):
        return {_TUPLE: list(map(_tag_types, state))}
    return list(map(_tag_types, state)) if isinstance(state, list) else state


def _untag_type(stored: dict[str, Any]) -> object:
    if stored.keys() == {_TUPLE}:
        return tuple(stored[_TUPLE])
    return dict(stored[_PAIRS]) if stored.keys() == {_PAIRS} else stored
