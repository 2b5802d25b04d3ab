"""What an export needs beside the trained weights to have the keys of its source."""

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
UNTRAINED = "untrained"  # the folder of those tensors, in a checkpoint

NamedTensors = Iterator[tuple[str, Tensor]]


@dataclass(frozen=True)
class StoredForm:
    places: Mapping[str, StoredLocation]  # of the table's tensors that lie under another key than their name
    # A slice of those tensors, as stored, except that FP8 is widened to the dtype.
    untrained: Callable[[torch.dtype, slice], NamedTensors]

    @classmethod
    def read(cls, folder: Path) -> "StoredForm":
        """From a checkpoint's description of its model, which has neither part for a usual source."""
        saved = json.loads((folder / _PLACES).read_bytes()) if (folder / _PLACES).is_file() else {}
        places = {
            name: StoredLocation(key, expert, row, tuple(stack))
            for name, (key, expert, row, stack) in saved.items()
        }
        return cls(places, partial(_read_all, folder / UNTRAINED))

    def write_places(self, folder: Path) -> None:
        if self.places:
            (folder / _PLACES).write_text(
                json.dumps({name: astuple(each) for name, each in self.places.items()})
            )

    def arrange(self, trained: Iterable[tuple[str, Tensor]]) -> NamedTensors:
        """The tensors under their keys. A stack of experts is held until it is full."""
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
            stacks[place.key][place.expert].narrow(0, place.first_row, len(tensor)).copy_(tensor)
            missing[place.key] -= tensor.numel()
            if not missing[place.key]:
                yield place.key, stacks.pop(place.key)
        assert not stacks, f"no weights came for part of {list(stacks)}"


def _read_all(folder: Path, dtype: torch.dtype, share: slice) -> NamedTensors:
    for path in sorted(folder.glob("*.safetensors"))[share]:
        with safe_open(path, "pt") as file:
            yield from ((key, file.get_tensor(key)) for key in file.keys())  # noqa: SIM118 (it is no mapping)
