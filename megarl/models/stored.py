"""Where each tensor of the parameter table lies in a checkpoint, in any form that transformers loads."""

import pickle
import re
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from megarl.errors import UserError
from megarl.models.architecture import Architecture
from megarl.models.entries import Entry, Shape
from megarl.models.table import parameter_table

_HEAD, _EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"


@dataclass(frozen=True)
class _Place:
    key: str  # in its file
    expert: int | None = None  # within a tensor that stacks the experts
    first_row: int = 0  # within gate and up together


class StoredTensors:
    """Making one checks that the files hold exactly the tensors that the table expects."""

    def __init__(self, paths: Sequence[Path], model: Architecture, name: str) -> None:
        self.paths = paths
        self._files: dict[str, Path] = {}
        self._shapes: dict[str, Shape] = {}
        for path in paths:
            try:
                self._list(path)
            except (OSError, SafetensorError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
                raise UserError(f"model.path: cannot read the weights in {path}: {error}") from error
        self._places: dict[str, _Place] = {}
        for entry in parameter_table(model):
            self._places |= self._locate(entry, model, name)
        used = {place.key for place in self._places.values()}
        # Some checkpoints also store a tied head, or frequencies that follow from the configuration.
        if extra := [
            key for key in self._shapes if key not in used and not key.endswith((_HEAD, "inv_freq"))
        ]:
            raise UserError(f"{name} holds {extra[0]}, for which its config.json has no place")
        if model.tied and _HEAD in self._shapes and not self._head_is_embedding():
            raise UserError(
                f"{name} has a head of its own; set tie_word_embeddings to false in its config.json"
            )

    @property
    def is_usual(self) -> bool:
        """Safetensors under the table's own names, which is what SGLang reads."""
        is_safe = all(path.suffix == ".safetensors" for path in self.paths)
        return is_safe and all(place == _Place(tensor) for tensor, place in self._places.items())

    @contextmanager
    def opened(self) -> Iterator["TensorReader"]:
        with ExitStack() as stack:
            files = {path: _open(path, stack) for path in self.paths}
            yield TensorReader({key: files[path] for key, path in self._files.items()}, self._places)

    def _list(self, path: Path) -> None:
        with ExitStack() as stack:
            file = _open(path, stack)
            for key in file.keys():  # noqa: SIM118 (it may be no mapping)
                shape = file[key].shape if isinstance(file, dict) else file.get_slice(key).get_shape()
                self._files[key], self._shapes[key] = path, tuple(shape)

    def _locate(self, entry: Entry, model: Architecture, name: str) -> dict[str, _Place]:
        places, first_row = {}, 0
        for tensor, shape in entry.tensors.items():
            # Without `model.` as a bare trunk saves them, or under the name of transformers' own parameter.
            keys = [tensor, tensor.removeprefix("model.")]
            keys += [_HEAD] if model.tied and tensor == _EMBEDDING else []
            if entry.transformers and entry.expert is None and len(entry.tensors) == 1:
                keys.append(entry.transformers)
            key = next((each for each in keys if each in self._shapes), None)
            if key is None and entry.expert is not None and (stacked := self._stacked(entry)):
                places[tensor] = _Place(stacked, entry.expert, first_row)
            elif key is not None and self._shapes[key] == shape:
                places[tensor] = _Place(key)
            else:
                found = self._shapes[key] if key else "missing"
                raise UserError(f"{name}: config.json implies {tensor} {shape}, but it is {found}")
            first_row += shape[0]
        return places

    def _stacked(self, entry: Entry) -> str | None:
        """The tensor [experts, rows, columns] that holds the entry, as transformers 5 keeps experts."""
        shapes = list(entry.tensors.values())
        wanted = (sum(shape[0] for shape in shapes), shapes[0][1])
        beside_router = re.sub(r"experts\..*", "experts.", next(iter(entry.tensors)))
        own = str(entry.transformers)
        for key in (own, beside_router + own.rpartition(".")[2]):
            shape = self._shapes.get(key, ())
            if shape[1:] == wanted and shape[0] > (entry.expert or 0):
                return key
        return None

    def _head_is_embedding(self) -> bool:
        """Judged by the first rows. Training moves every row of an untied head."""
        rows = min(256, self._shapes[_HEAD][0])
        with self.opened() as reader:
            return torch.equal(reader.read(_HEAD, 0, 0, rows), reader.read(_EMBEDDING, 0, 0, rows))


@dataclass(frozen=True)
class TensorReader:
    _files: Mapping[str, Any]  # by key
    _places: Mapping[str, _Place]

    def read(self, tensor: str, axis: int, start: int, stop: int) -> Tensor:
        """Only those rows or columns."""
        place = self._places.get(tensor, _Place(tensor))
        file = self._files[place.key]
        stored = file[place.key] if isinstance(file, dict) else file.get_slice(place.key)
        if place.expert is None:
            return stored[:, start:stop] if axis else stored[start:stop]
        if axis:  # only the down projection is cut by columns, and it stands alone
            return stored[place.expert, :, start:stop]
        return stored[place.expert, place.first_row + start : place.first_row + stop]


def _open(path: Path, stack: ExitStack) -> Any:
    if path.suffix == ".safetensors":
        return stack.enter_context(safe_open(path, "pt"))
    loaded = torch.load(path, map_location="cpu", mmap=zipfile.is_zipfile(path), weights_only=True)
    if not (isinstance(loaded, dict) and all(isinstance(each, Tensor) for each in loaded.values())):
        raise RuntimeError("it holds more than tensors by name")
    return loaded
