"""Finds and reads the parameter table's tensors in a checkpoint, in any form that transformers loads."""

import math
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
from megarl.models import fp8, int4, mxfp4
from megarl.models.architecture import Architecture
from megarl.models.entries import Shape, TableEntry
from megarl.models.table import SCORE, constants, parameter_table

_HEAD = "lm_head.weight"
# Key prefixes that may replace `model.`: none in a model without a head, longer ones in vision models.
_TRUNKS = (
    *("model.", "", "model.language_model.", "language_model.model.", "language_model."),
    *("model.text_model.", "backbone."),
)
_Corner = tuple[int, int]  # the row and column at which a slice starts in its matrix


@dataclass(frozen=True)
class StoredLocation:
    """Where a checkpoint stores one tensor of the parameter table."""

    key: str
    expert: int | None = None  # the index along the first axis, if the key holds stacked experts
    first_row: int = 0  # within that expert's fused gate and up projection
    stack: Shape = ()  # the shape of the stacked tensor
    is_transposed: bool = False  # each expert is stored as [columns, rows], as in Qwen3-VL and gpt-oss


class StoredTensors:
    """An index of the weight files. Raises unless they hold exactly the tensors that the table expects."""

    def __init__(
        self,
        paths: Sequence[Path],
        model: Architecture,
        name: str,
        config: Mapping[str, Any],
        has_score: bool,
    ) -> None:
        """Without `has_score`, the files are a language model's, even if `model` is a reward model."""
        self.paths, self._model, self._name = paths, model, name
        self._fp8_block, self._int4_group = fp8.block_size(config), int4.group_size(config)
        self._files: dict[str, Path] = {}
        self._shapes: dict[str, Shape] = {}
        self._fp8_keys: set[str] = set()
        for path in paths:
            try:
                self._read_header(path)
            except (OSError, SafetensorError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
                raise UserError(f"model.path: cannot read the weights in {path}: {error}") from error
        scales = [*self._checked_scales(), *self._add_packed_matrices(), *self._add_mxfp4_stacks()]
        self.places: dict[str, StoredLocation] = {}
        for entry in parameter_table(model):
            if has_score or SCORE not in entry.tensors:
                self.places |= self._locate(entry)
        self.constant_keys = {c.name: self.find(c.name, c.shape, c.transformers) for c in constants(model)}
        used = {*scales, *self.constant_keys.values(), *(place.key for place in self.places.values())}
        others = [key for key in self._shapes if key not in used]
        # The keys that an export copies from these files, as training does not change them.
        self.untrained = [*self.constant_keys.values(), *(k for k in others if k.startswith(model.untrained))]
        # Some checkpoints also store a tied head, or frequencies that follow from the configuration.
        for key in others:
            if not (key.startswith(model.untrained) or key.endswith((_HEAD, "inv_freq"))):
                raise UserError(f"{name} holds {key}, for which its config.json has no place")
        head = next((key for key in self._keys(_HEAD) if key in self._shapes), None)
        if model.tied and head and not self._is_embedding(head):
            advice = "set tie_word_embeddings to false in its config.json"
            raise UserError(f"{name} has a head of its own; {advice}")

    @contextmanager
    def opened(self, keys: Sequence[str] | None = None) -> Iterator["TensorReader"]:
        """A reader for `keys` (default: all), with their files open."""
        keys = list(self._files if keys is None else keys)
        keys += [key + fp8.SCALE_SUFFIX for key in keys if key in self._fp8_keys]
        packed = {key: self._shapes[key][1] for key in keys if key + int4.PACKED in self._files}
        stacks = {key: self._shapes[key][1] for key in keys if key + mxfp4.BLOCKS in self._files}
        keys = [key for key in keys if key not in packed and key not in stacks]
        keys += [key + part for key in stacks for part in (mxfp4.BLOCKS, mxfp4.SCALES)]
        keys += [key + part for key in packed for part in (int4.PACKED, int4.SCALES)]
        with ExitStack() as stack:
            files = {path: _open(path, stack) for path in {self._files[key] for key in keys}}
            by_key = {key: files[self._files[key]] for key in keys}
            for key, columns in packed.items():
                parts = [_lazy(by_key[key + part], key + part) for part in (int4.PACKED, int4.SCALES)]
                by_key[key] = {key: int4.Int4Matrix(parts[0], parts[1], self._int4_group or 0, columns)}
            for key, inputs in stacks.items():
                parts = [_lazy(by_key[key + part], key + part) for part in (mxfp4.BLOCKS, mxfp4.SCALES)]
                by_key[key] = {key: mxfp4.Mxfp4Stack(parts[0], parts[1], inputs)}
            yield TensorReader(by_key, self.places, self._fp8_block)

    def _read_header(self, path: Path) -> None:
        with ExitStack() as stack:
            file = _open(path, stack)
            for key in file.keys():  # noqa: SIM118 (it may be no mapping)
                if isinstance(file, dict):
                    shape, is_fp8 = file[key].shape, "float8" in str(file[key].dtype)
                else:
                    header = file.get_slice(key)
                    shape, is_fp8 = header.get_shape(), header.get_dtype().startswith("F8")
                self._files[key], self._shapes[key] = path, tuple(shape)
                if is_fp8:
                    self._fp8_keys.add(key)

    def _checked_scales(self) -> list[str]:
        """Checks that each FP8 tensor has scales of the right shape, and returns the scales' keys."""
        for key in sorted(self._fp8_keys):
            if not self._fp8_block:
                raise UserError(
                    f"{self._name} holds {key} in FP8, but its config.json has no weight_block_size"
                )
            scales, shape = key + fp8.SCALE_SUFFIX, fp8.scale_shape(self._shapes[key], self._fp8_block)
            self._require(scales, scales, shape)
        return [key + fp8.SCALE_SUFFIX for key in self._fp8_keys]

    def _add_packed_matrices(self) -> list[str]:
        """Indexes each INT4 matrix under the key that it would have unquantised. Returns its parts' keys."""
        keys = [
            key.removesuffix(int4.PACKED) for key in self._shapes if key.endswith(f".weight{int4.PACKED}")
        ]
        for key in keys:
            if not self._int4_group:
                raise UserError(f"{self._name} holds {key} packed, but its config.json names no INT4 groups")
            rows, words = self._shapes[key + int4.PACKED]
            self._files[key], self._shapes[key] = (
                self._files[key + int4.PACKED],
                (rows, int4.PER_WORD * words),
            )
            groups = math.ceil(int4.PER_WORD * words / self._int4_group)
            self._require(key + int4.SCALES, key + int4.SCALES, (rows, groups))
        return [key + part for key in keys for part in (int4.PACKED, int4.SCALES, int4.SHAPE)]

    def _add_mxfp4_stacks(self) -> list[str]:
        """As `_add_packed_matrices`, for stacked experts in MXFP4."""
        keys = [
            key.removesuffix(mxfp4.BLOCKS) for key in self._shapes if key.endswith(f"_proj{mxfp4.BLOCKS}")
        ]
        for key in keys:
            shape = self._shapes[key + mxfp4.BLOCKS]
            if shape[3:] != (mxfp4.GROUP // 2,):
                raise UserError(
                    f"{self._name} holds {key} in blocks of the shape {shape}, which is not MXFP4"
                )
            self._require(key + mxfp4.SCALES, key + mxfp4.SCALES, shape[:3])
            self._files[key] = self._files[key + mxfp4.BLOCKS]
            self._shapes[key] = shape[0], mxfp4.GROUP * shape[2], shape[1]
        return [key + part for key in keys for part in (mxfp4.BLOCKS, mxfp4.SCALES)]

    def _keys(self, tensor: str) -> list[str]:
        """The keys under which `tensor` may be stored."""
        if tensor == _HEAD:
            return [tensor, f"language_model.{tensor}"]
        keys = [trunk + tensor.removeprefix("model.") for trunk in _TRUNKS]
        return (
            [*keys, *self._keys(_HEAD)] if self._model.tied and tensor == self._model.embedding_name else keys
        )

    def find(self, tensor: str, shape: Shape, other_name: str | None = None) -> str:
        """The key under which `tensor` is stored. Raises unless it is there, with that shape."""
        keys = [*self._keys(tensor), *(self._keys(other_name) if other_name else ())]
        key = next((key for key in keys if key in self._shapes), tensor)
        self._require(tensor, key, shape)
        return key

    def _require(self, tensor: str, key: str, shape: Shape) -> None:
        if (actual := self._shapes.get(key, "missing")) != shape:
            raise UserError(f"{self._name}: config.json implies {tensor} {shape}, but it is {actual}")

    def _locate(self, entry: TableEntry) -> dict[str, StoredLocation]:
        places, first_row = {}, 0
        stacked = None if entry.expert is None else self._stacked(entry)
        for tensor, shape in entry.tensors.items():
            if stacked:
                stack = self._shapes[stacked]
                is_transposed = entry.is_linear and (entry.only_stacked or stack[2] != shape[1])
                places[tensor] = StoredLocation(stacked, entry.expert, first_row, stack, is_transposed)
            else:  # perhaps under the name of transformers' own parameter
                is_renamed = entry.expert is None and len(entry.tensors) == 1
                other_name = entry.transformers if is_renamed else None
                places[tensor] = StoredLocation(self.find(tensor, shape, other_name))
            first_row += shape[0]
        return places

    def _stacked(self, entry: TableEntry) -> str | None:
        """The key of the entry's stack [experts, rows, columns], or of its transpose, if there is one."""
        assert self._model.experts
        shapes = list(entry.tensors.values())
        wanted = (self._model.experts.count, sum(shape[0] for shape in shapes), *shapes[0][1:])
        beside_router = re.sub(r"experts\..*", "experts.", next(iter(entry.tensors)))
        parameter = str(entry.transformers)
        keys = [*self._keys(parameter), *self._keys(beside_router + parameter.rpartition(".")[2])]
        transposed = (wanted[0], *reversed(wanted[1:]))
        if entry.only_stacked:
            return self.find(parameter, transposed)
        return next((key for key in keys if self._shapes.get(key) in (wanted, transposed)), None)

    def _is_embedding(self, head: str) -> bool:
        """Whether the head equals the embedding. The first rows suffice, as training changes every row."""
        rows = min(256, self._shapes[head][0])
        with self.opened() as reader:
            return torch.equal(
                reader.read(head, 0, 0, rows), reader.read(self._model.embedding_name, 0, 0, rows)
            )


@dataclass(frozen=True)
class TensorReader:
    """Reads tensors or slices from open weight files, and widens FP8, INT4 and MXFP4 to fp32."""

    _files: Mapping[str, Any]  # by key
    _places: Mapping[str, StoredLocation]
    _fp8_block: tuple[int, int] | None

    def read(self, tensor: str, axis: int, start: int, stop: int) -> Tensor:
        """Reads `start:stop` along `axis`. In stacked experts, only `down_proj` is read by columns."""
        place = self._places.get(tensor, StoredLocation(tensor))
        expert = () if place.expert is None else (place.expert,)
        first = start if axis else place.first_row + start
        axis = 1 - axis if place.is_transposed else axis
        cut = (slice(None),) * axis + (slice(first, first + stop - start),)
        corner = (0, first) if axis else (first, 0)
        values = self._dequantize(
            place.key, _lazy(self._files[place.key], place.key)[*expert, *cut], expert, corner
        )
        return values.T if place.is_transposed else values

    def whole(self, key: str, widened_to: torch.dtype = torch.float32) -> Tensor:
        file = self._files[key]
        stored = file[key] if isinstance(file, dict) else file.get_tensor(key)
        if isinstance(stored, int4.Int4Matrix):
            return stored[:, :].to(widened_to)
        values = self._dequantize(key, stored, (), (0, 0))
        return stored if values is stored else values.to(widened_to)

    def _dequantize(self, key: str, values: Tensor, expert: tuple[int, ...], corner: _Corner) -> Tensor:
        if not self._fp8_block or key + fp8.SCALE_SUFFIX not in self._files:
            return values
        scales = _lazy(self._files[key + fp8.SCALE_SUFFIX], key + fp8.SCALE_SUFFIX)[*expert, :]
        return fp8.dequantize(values, scales, self._fp8_block, corner)


def _lazy(file: Any, key: str) -> Any:
    return file[key] if isinstance(file, dict) else file.get_slice(key)


def _open(path: Path, stack: ExitStack) -> Any:
    if path.suffix == ".safetensors":
        return stack.enter_context(safe_open(path, "pt"))
    loaded = torch.load(path, map_location="cpu", mmap=zipfile.is_zipfile(path), weights_only=True)
    if not (isinstance(loaded, dict) and all(isinstance(value, Tensor) for value in loaded.values())):
        raise RuntimeError("it is not a dict of tensors")
    return loaded
