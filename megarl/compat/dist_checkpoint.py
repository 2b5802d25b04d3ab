"""Saves Megatron `torch_dist` checkpoints one slice at a time, and loads them without trusting pickles.

Megatron 0.16.1 writes from forked processes, which outlive a killed trainer. torch 2.13's own writer copies
every tensor to pinned memory and keeps them all until its file is done.
"""

import io
import os
import pickle
import warnings
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.distributed.checkpoint.storage import WriteResult

from megarl.compat.megatron import prepare_megatron

prepare_megatron()

from megatron.core.dist_checkpointing.core import CheckpointingConfig, save_config  # noqa: E402

_METADATA_CLASSES = {
    "pathlib": {"PosixPath"},
    "torch": {"Size", "float32"},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        "BytesStorageMetadata",
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
}


@dataclass(frozen=True)
class TensorSlice:
    """A rectangular slice of the checkpoint's tensor `key`."""

    key: str
    whole: tuple[int, ...]  # the stored tensor's shape
    corner: tuple[int, ...]  # the slice's offset on each axis
    data: Tensor
    is_copy: bool = False  # another rank writes the same slice

    @property
    def index(self) -> MetadataIndex:
        return MetadataIndex(self.key, self.corner)

    @property
    def chunk(self) -> dcp.ChunkStorageMetadata:
        return dcp.ChunkStorageMetadata(torch.Size(self.corner), self.data.shape)


@dataclass(frozen=True)
class WrittenFile:
    """A saved file, with the size and CRC-32 by which it is verified."""

    path: Path
    size: int
    crc: int


def save_slices(
    slices: Sequence[TensorSlice], to_host: Callable[[Tensor], Tensor], folder: Path, group: Any
) -> WrittenFile:
    """Writes one file on each rank. All ranks call this together. `to_host` copies a slice to the host."""
    writer = _Writer(folder)
    try:
        dcp.save({}, storage_writer=writer, planner=_SavePlanner(slices, to_host), process_group=group)
    except dcp.CheckpointException as failure:
        raise _first_cause(failure) from None
    if group.rank() == 0:  # what Megatron's own loader looks for
        torch.save({}, folder / "common.pt")
        save_config(CheckpointingConfig("torch_dist", 1), str(folder))
    assert writer.written
    return writer.written


class _SavePlanner(dcp.DefaultSavePlanner):
    def __init__(self, slices: Sequence[TensorSlice], to_host: Callable[[Tensor], Tensor]) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._slices = {piece.index: piece for piece in slices if not piece.is_copy}
        self._to_host = to_host

    def create_local_plan(self) -> dcp.SavePlan:
        items = []
        for index, piece in self._slices.items():
            data = TensorWriteData(piece.chunk, TensorProperties(piece.data.dtype), torch.Size(piece.whole))
            items.append(dcp.WriteItem(index, WriteItemType.SHARD, tensor_data=data))
        return dcp.SavePlan(items)

    def resolve_data(self, write_item: dcp.WriteItem) -> Tensor:
        return self._to_host(self._slices[write_item.index].data)


class _Writer(dcp.FileSystemWriter):
    """A writer that computes the CRC as it writes, so that the file need not be read back."""

    written: WrittenFile | None = None

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> torch.futures.Future[Any]:
        path, results, crc = Path(self.path, f"{plan.storage_data.prefix}0.distcp"), [], 0
        with path.open("wb") as file:
            for item in plan.items:
                record = serialise(planner.resolve_data(item))
                location = _StorageInfo(path.name, file.tell(), len(record))
                results.append(WriteResult(item.index, len(record), location))
                file.write(record)
                crc = zlib.crc32(record, crc)
            file.flush()
            os.fsync(file.fileno())
            self.written = WrittenFile(path, file.tell(), crc)
        done: torch.futures.Future[Any] = torch.futures.Future()
        done.set_result(results)
        return done


def serialise(tensor: object) -> bytes:
    record = io.BytesIO()
    torch.save(tensor, record)
    # Not `getbuffer`: Python 3.12.1 crashes if it collects that view in a cycle, as after a failed write.
    return record.getvalue()


def _first_cause(failure: dcp.CheckpointException) -> BaseException:
    """Unwraps the first rank's error, such as a full disk. torch's wrapper is not an `Exception`."""
    return next(iter(failure.failures.values()))[0]


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _METADATA_CLASSES.get(module, ()):
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, which a checkpoint has no use for")
        return super().find_class(module, name)


class _LoadPlanner(dcp.DefaultLoadPlanner):
    def __init__(self, slices: Sequence[TensorSlice]) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._slices = slices

    def create_local_plan(self) -> dcp.LoadPlan:
        assert self.metadata
        items = []
        for number, piece in enumerate(self._slices):
            stored = self.metadata.state_dict_metadata.get(piece.key)
            if not isinstance(stored, dcp.TensorStorageMetadata) or stored.size != piece.whole:
                raise ValueError(f"the checkpoint has no {piece.key} of shape {piece.whole}")
            for item in create_read_items_for_chunk_list(piece.key, stored, [piece.chunk]):
                items.append(replace(item, dest_index=MetadataIndex(piece.key, index=number)))
        return dcp.LoadPlan(items)

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        assert index.index is not None
        return self._slices[index.index].data


class Reader(dcp.FileSystemReader):
    """A checkpoint reader that, unlike torch's and Megatron's, unpickles only known metadata classes.

    Tensors need no such care, as torch loads them with `weights_only`.
    """

    @cached_property
    def metadata(self) -> dcp.Metadata:
        return _MetadataUnpickler(io.BytesIO(Path(self.path, ".metadata").read_bytes())).load()

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        return self.metadata

    @torch.no_grad()
    def fill(self, slices: Sequence[TensorSlice]) -> None:
        """Loads each slice's `data` in place, without communicating with other ranks."""
        with warnings.catch_warnings(action="ignore"):  # torch warns that the load is not distributed
            try:
                dcp.load({}, storage_reader=self, planner=_LoadPlanner(slices), no_dist=True)
            except dcp.CheckpointException as failure:
                raise _first_cause(failure) from None
