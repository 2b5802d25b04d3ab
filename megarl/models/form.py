"""What an export needs, besides the trained weights, to have the same keys as the source checkpoint."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import astuple, dataclass
from functools import partial
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from megarl.models.stored import StoredLocation

_PLACES = "places.json"
UNTRAINED = "untrained"  # the folder of untrained tensors in a training checkpoint

NamedTensors = Iterator[tuple[str, Tensor]]


@dataclass(frozen=True)
class StoredForm:
    """The source checkpoint's keys for the trained tensors, and its untrained tensors."""

    places: Mapping[str, StoredLocation]  # only for tensors whose key differs from their name in the table
    # Yields a slice of the untrained tensors as stored, except that FP8 is dequantised to the dtype.
    untrained: Callable[[torch.dtype, slice], NamedTensors]

    @classmethod
    def read(cls, folder: Path) -> "StoredForm":
        """Reads the form from a training checkpoint. For most source models, both parts are empty."""
        saved = json.loads((folder / _PLACES).read_bytes()) if (folder / _PLACES).is_file() else {}
        places = {
            name: StoredLocation(key, expert, row, tuple(stack), *optional)
            for name, (key, expert, row, stack, *optional) in saved.items()
        }
        return cls(places, partial(_read_tensors, folder / UNTRAINED))

    def write_places(self, folder: Path) -> None:
        if self.places:
            places = {name: astuple(place) for name, place in self.places.items()}
            (folder / _PLACES).write_text(json.dumps(places))

    def arrange(self, trained: Iterable[tuple[str, Tensor]]) -> NamedTensors:
        """Yields the tensors under their source keys. Stacked experts are buffered until all have arrived."""
        stacks: dict[str, Tensor] = {}
        missing: dict[str, int] = {}
        for name, tensor in trained:
            place = self.places.get(name, StoredLocation(name))
            if place.expert is None:
                yield place.key, tensor
                continue
            if place.key not in stacks:
                stacks[place.key] = torch.empty(place.stack, dtype=tensor.dtype)
                missing[place.key] = stacks[place.key].numel()
            matrix = stacks[place.key][place.expert]
            (matrix.T if place.is_transposed else matrix).narrow(0, place.first_row, len(tensor)).copy_(
                tensor
            )
            missing[place.key] -= tensor.numel()
            if not missing[place.key]:
                yield place.key, stacks.pop(place.key)
        assert not stacks, f"no weights came for part of {list(stacks)}"


def _read_tensors(folder: Path, dtype: torch.dtype, share: slice) -> NamedTensors:
    for path in sorted(folder.glob("*.safetensors"))[share]:
        with safe_open(path, "pt") as file:
            yield from ((key, file.get_tensor(key)) for key in file.keys())  # noqa: SIM118 (it is no mapping)
