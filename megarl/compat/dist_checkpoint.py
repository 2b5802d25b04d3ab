"""Megatron's distributed checkpoints, written without helper processes and read without trusting pickles."""

import io
import pickle
import warnings
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

from megarl.compat.megatron import prepare_megatron

prepare_megatron()

from megatron.core import dist_checkpointing  # noqa: E402
from megatron.core.dist_checkpointing.strategies import torch as strategies  # noqa: E402

ShardedTensor = dist_checkpointing.ShardedTensor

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


def _for_torch(blocks: Mapping[str, Any], loading: bool) -> dict[str, Any]:
    by_key, _, _ = strategies._replace_state_dict_keys_with_sharded_keys(blocks, not loading)
    return dict(strategies.mcore_to_pyt_state_dict(by_key, loading))


class _InProcess(strategies.TorchDistSaveShardedStrategy):
    """0.16.1 writes from forked processes, which outlive a killed trainer and hang it if one dies."""

    def __init__(self, group: Any) -> None:
        super().__init__("torch_dist", 1)
        self._group = group

    def save(self, blocks: Mapping[str, Any], folder: Path) -> None:
        planner = strategies.MCoreSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        try:
            dcp.save(
                _for_torch(blocks, False),
                storage_writer=dcp.FileSystemWriter(folder),
                planner=planner,
                process_group=self._group,
            )
        except dcp.CheckpointException as failure:
            raise _first_cause(failure) from None


def _first_cause(failure: dcp.CheckpointException) -> BaseException:
    """torch wraps what the ranks raised, such as a full disk, in something that is no `Exception`."""
    return next(iter(failure.failures.values()))[0]


def save_blocks(blocks: Mapping[str, Any], folder: Path, group: Any) -> None:
    """All ranks call this together. Megatron's validation takes only regular grids; torch's still runs."""
    dist_checkpointing.save(dict(blocks), str(folder), _InProcess(group), validate_access_integrity=False)


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _METADATA_CLASSES.get(module, ()):
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, which a checkpoint has no use for")
        return super().find_class(module, name)


class Reader(dcp.FileSystemReader):
    """torch and Megatron unpickle a checkpoint's metadata freely. Tensors they load with `weights_only`."""

    @cached_property
    def metadata(self) -> dcp.Metadata:
        return _MetadataUnpickler(io.BytesIO(Path(self.path, ".metadata").read_bytes())).load()

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        return self.metadata

    def fill_blocks(self, blocks: Mapping[str, Any]) -> None:
        self.fill(_for_torch(blocks, True))

    @torch.no_grad()
    def fill(self, tensors: dict[str, Any]) -> None:
        """Involves no other rank."""
        planner = dcp.DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        with warnings.catch_warnings(action="ignore"):  # that it is not distributed
            try:
                dcp.load(tensors, storage_reader=self, planner=planner, no_dist=True)
            except dcp.CheckpointException as failure:
                raise _first_cause(failure) from None
