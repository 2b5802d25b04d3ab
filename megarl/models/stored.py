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
from megarl.models import fp8
from megarl.models.architecture import Architecture
from megarl.models.entries import Shape, TableEntry
from megarl.models.table import parameter_table, router_biases

_HEAD, _EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"
# What may stand for `model.`: nothing in a bare trunk, and more in a model that also sees images.
_TRUNKS = ("model.", "", "model.language_model.", "language_model.model.", "language_model.")


@dataclass(frozen=True)
class StoredLocation:
    key: str  # in its file
    expert: int | None = None  # within a tensor that stacks the experts
    first_row: int = 0  # within gate and up together
    stack: Shape = ()  # of that tensor


class StoredTensors:
    """Making one checks that the files hold exactly the tensors that the table expects."""

    def __init__(
        self, paths: Sequence[Path], model: Architecture, name: str, fp8_block: tuple[int, int] | None = None
    ) -> None:
        self.paths, self._model, self._name, self._fp8_block = paths, model, name, fp8_block
        self._files: dict[str, Path] = {}
        self._shapes: dict[str, Shape] = {}
        self._narrow: set[str] = set()  # the keys of tensors in FP8
        for path in paths:
            try:
                self._list(path)
            except (OSError, SafetensorError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
                raise UserError(f"model.path: cannot read the weights in {path}: {error}") from error
        scales = self._checked_scales()
        self.places: dict[str, StoredLocation] = {}
        for entry in parameter_table(model):
            self.places |= self._locate(entry)
        experts = model.experts.count if model.experts else 0
        self.fixed = {bias: self._find(bias, (experts,)) for bias in router_biases(model).values()}  # keys
        used = {*scales, *self.fixed.values(), *(place.key for place in self.places.values())}
        others = [key for key in self._shapes if key not in used]
        # The keys that an export takes from here, as training does not change them.
        self.untrained = [*self.fixed.values(), *(key for key in others if key.startswith(model.untrained))]
        # Some checkpoints also store a tied head, or frequencies that follow from the configuration.
        if extra := [
            key
            for key in others
            if not (key.startswith(model.untrained) or key.endswith((_HEAD, "inv_freq")))
        ]:
            raise UserError(f"{name} holds {extra[0]}, for which its config.json has no place")
        head = next((key for key in self._keys(_HEAD) if key in self._shapes), None)
        if model.tied and head and not self._is_embedding(head):
            raise UserError(
                f"{name} has a head of its own; set tie_word_embeddings to false in its config.json"
            )

    @contextmanager
    def opened(self) -> Iterator["TensorReader"]:
        with ExitStack() as stack:
            yield self.reader(list(self._files), stack)

    def reader(self, keys: Sequence[str], stack: ExitStack) -> "TensorReader":
        """For those keys, with its files open until `stack` closes."""
        keys = [*keys, *(key + fp8.SCALE_SUFFIX for key in keys if key in self._narrow)]
        files = {path: _open(path, stack) for path in {self._files[key] for key in keys}}
        return TensorReader({key: files[self._files[key]] for key in keys}, self.places, self._fp8_block)

    def _list(self, path: Path) -> None:
        with ExitStack() as stack:
            file = _open(path, stack)
            for key in file.keys():  # noqa: SIM118 (it may be no mapping)
                if isinstance(file, dict):
                    shape, is_narrow = file[key].shape, "float8" in str(file[key].dtype)
                else:
                    header = file.get_slice(key)
                    shape, is_narrow = header.get_shape(), header.get_dtype().startswith("F8")
                self._files[key], self._shapes[key] = path, tuple(shape)
                if is_narrow:
                    self._narrow.add(key)

    def _checked_scales(self) -> list[str]:
        """Their keys."""
        for key in sorted(self._narrow):
            if not self._fp8_block:
                raise UserError(
                    f"{self._name} holds {key} in FP8, but its config.json has no weight_block_size"
                )
            scales, shape = key + fp8.SCALE_SUFFIX, fp8.scale_shape(self._shapes[key], self._fp8_block)
            self._require(scales, scales, shape)
        return [key + fp8.SCALE_SUFFIX for key in self._narrow]

    def _keys(self, tensor: str) -> list[str]:
        """Those under which it may be stored."""
        if tensor == _HEAD:
            return [tensor, f"language_model.{tensor}"]
        keys = [trunk + tensor.removeprefix("model.") for trunk in _TRUNKS]
        return [*keys, *self._keys(_HEAD)] if self._model.tied and tensor == _EMBEDDING else keys

    def _find(self, tensor: str, shape: Shape, other_name: str | None = None) -> str:
        keys = [*self._keys(tensor), *(self._keys(other_name) if other_name else ())]
        key = next((each for each in keys if each in self._shapes), tensor)
        self._require(tensor, key, shape)
        return key

    def _require(self, tensor: str, key: str, shape: Shape) -> None:
        if (found := self._shapes.get(key, "missing")) != shape:
            raise UserError(f"{self._name}: config.json implies {tensor} {shape}, but it is {found}")

    def _locate(self, entry: TableEntry) -> dict[str, StoredLocation]:
        places, first_row = {}, 0
        stacked = None if entry.expert is None else self._stacked(entry)
        for tensor, shape in entry.tensors.items():
            if stacked:
                places[tensor] = StoredLocation(stacked, entry.expert, first_row, self._shapes[stacked])
            else:  # perhaps under the name of transformers' own parameter
                is_renamed = entry.expert is None and len(entry.tensors) == 1
                places[tensor] = StoredLocation(
                    self._find(tensor, shape, entry.transformers if is_renamed else None)
                )
            first_row += shape[0]
        return places

    def _stacked(self, entry: TableEntry) -> str | None:
        """The tensor [experts, rows, columns] that holds the entry, as transformers 5 keeps experts."""
        assert self._model.experts
        shapes = list(entry.tensors.values())
        wanted = (self._model.experts.count, sum(shape[0] for shape in shapes), shapes[0][1])
        beside_router = re.sub(r"experts\..*", "experts.", next(iter(entry.tensors)))
        own = str(entry.transformers)
        keys = [*self._keys(own), *self._keys(beside_router + own.rpartition(".")[2])]
        return next((key for key in keys if self._shapes.get(key) == wanted), None)

    def _is_embedding(self, head: str) -> bool:
        """Judged by the first rows. Training moves every row of an untied head."""
        rows = min(256, self._shapes[head][0])
        with self.opened() as reader:
            return torch.equal(reader.read(head, 0, 0, rows), reader.read(_EMBEDDING, 0, 0, rows))


@dataclass(frozen=True)
class TensorReader:
    """What is stored in FP8 comes out in fp32."""

    _files: Mapping[str, Any]  # by key
    _places: Mapping[str, StoredLocation]
    _fp8_block: tuple[int, int] | None

    def read(self, tensor: str, axis: int, start: int, stop: int) -> Tensor:
        """Only those rows or columns. Of stacked experts, only the down projection is cut by columns."""
        place = self._places.get(tensor, StoredLocation(tensor))
        expert = () if place.expert is None else (place.expert,)
        first = start if axis else place.first_row + start
        cut = (slice(None),) * axis + (slice(first, first + stop - start),)
        return self._widen(
            place.key, self._lazy(place.key)[*expert, *cut], expert, (0, first) if axis else (first, 0)
        )

    def whole(self, key: str, widened: torch.dtype = torch.float32) -> Tensor:
        file = self._files[key]
        stored = file[key] if isinstance(file, dict) else file.get_tensor(key)
        values = self._widen(key, stored, (), (0, 0))
        return stored if values is stored else values.to(widened)

    def _widen(self, key: str, values: Tensor, expert: tuple[int, ...], corner: tuple[int, int]) -> Tensor:
        if not self._fp8_block or key + fp8.SCALE_SUFFIX not in self._files:
            return values
        return fp8.widen(values, self._lazy(key + fp8.SCALE_SUFFIX)[*expert, :], self._fp8_block, corner)

    def _lazy(self, key: str) -> Any:
        file = self._files[key]
        return file[key] if isinstance(file, dict) else file.get_slice(key)


def _open(path: Path, stack: ExitStack) -> Any:
    if path.suffix == ".safetensors":
        return stack.enter_context(safe_open(path, "pt"))
    loaded = torch.load(path, map_location="cpu", mmap=zipfile.is_zipfile(path), weights_only=True)
    if not (isinstance(loaded, dict) and all(isinstance(each, Tensor) for each in loaded.values())):
        raise RuntimeError("it holds more than tensors by name")
    return loaded
