"""Writes sharded weights as a Hugging Face folder. A rank holds one file's tensors at a time."""

import copy
import json
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from megarl.distributed.groups import HostGroup
from megarl.models.form import UNTRAINED, NamedTensors, StoredForm
from megarl.models.placement import Placement, Shard, ShardOwners, checkpoint_placement
from megarl.models.pretrained import INDEX_FILE, WEIGHTS_FILE, Pretrained
from megarl.models.stored import StoredLocation
from megarl.models.table import parameter_count
from megarl.resharding.transfer import ShardedWeights, Tensors, carve

FILE_BYTES = 2 << 30


@dataclass(frozen=True)
class _WeightsFile:
    path: Path
    keys: list[str]
    nbytes: int


def export_model(
    weights: ShardedWeights,
    source: Pretrained,
    folder: Path,
    trainers: HostGroup,
    file_bytes: int = FILE_BYTES,
    notes: Mapping[str, str] | None = None,
) -> None:
    """Writes a new folder, with the small files `notes`. All `trainers` call this, and write a share."""
    target = _writer_placement(source, weights.dtype, trainers.size, file_bytes)
    writers = [owner.ranks[0] for owner in target.owners]
    target = source.adapter.merging(target) if source.adapter else target
    if trainers.rank == 0:
        write_description(source, weights.dtype, folder)
        for name, text in (notes or {}).items():
            (folder / name).write_text(text)
    trainers.barrier()
    buckets = weights.stream(target, partial(carve, weights.allocate(target)))
    trained = (item for bucket in buckets for item in bucket.items())
    files = []
    if trainers.rank in writers:
        share = slice(writers.index(trainers.rank), None, len(writers))
        untrained = source.form.untrained(weights.dtype, share)
        named = chain(source.form.arrange(trained), untrained)
        files = _write_files(named, folder, file_bytes, writer=trainers.rank)
    for _ in trained:  # a rank that writes nothing still sends
        pass
    # Each rank renames its own files, which a shared file system may not yet show to the others.
    counts = trainers.merge({trainers.rank: len(files)} if files else {})
    before = sum(count for rank, count in counts.items() if rank < trainers.rank)
    written = trainers.gather_on_first(_rename_files(files, before, sum(counts.values())))
    if trainers.rank == 0:
        _write_index(list(chain.from_iterable(written)), folder)


def _writer_placement(source: Pretrained, dtype: torch.dtype, ranks: int, file_bytes: int) -> Placement:
    """Splits the tensors evenly over ranks spread across the nodes, with about one file or more each.

    Tensors that the source stores under one key go to the same rank.
    """
    by_key = defaultdict(list)
    for shard in checkpoint_placement(source.architecture, [0]).shards(0):
        by_key[source.form.places.get(shard.name, StoredLocation(shard.name)).key].append(shard)
    total, done = parameter_count(source.architecture), 0
    writers = min(ranks, math.ceil(total * dtype.itemsize / file_bytes))
    shares: dict[int, list[Shard]] = defaultdict(list)
    for shards in by_key.values():
        shares[done * writers // total * ranks // writers] += shards
        done += sum(shard.size for shard in shards)
    return Placement(tuple(ShardOwners(tuple(shards), (rank,)) for rank, shards in shares.items()))


def export_adapter(
    weights: ShardedWeights, source: Pretrained, folder: Path, notes: Mapping[str, str] | None = None
) -> None:
    """Writes the adapter in PEFT's format. All ranks call this, and rank 0 writes."""
    assert source.adapter
    factors = weights.copy_to_host(source.adapter.whole([0]))
    if weights.job.rank == 0:
        template = source.tokenizer_files.changed_template
        source.adapter.write(factors, source.address, folder, source.trunk, template)
        for name, text in (notes or {}).items():
            (folder / name).write_text(text)


def write_model(
    buckets: Iterable[Tensors], dtype: torch.dtype, source: Pretrained, form: StoredForm, folder: Path
) -> None:
    """Writes a new Hugging Face folder from this process alone."""
    write_description(source, dtype, folder)
    trained = (item for bucket in buckets for item in bucket.items())
    _write_weights(chain(form.arrange(trained), form.untrained(dtype, slice(None))), folder)


def write_description(source: Pretrained, dtype: torch.dtype, folder: Path) -> None:
    """Writes all of a Hugging Face folder except the weights."""
    folder.mkdir(parents=True)
    config = copy.deepcopy(source.raw_config)
    for part in filter(None, [config, config.get("text_config")]):
        # transformers 5 reads `dtype`, and older programs read `torch_dtype`.
        part["dtype"] = part["torch_dtype"] = str(dtype).removeprefix("torch.")
        part.pop("quantization_config", None)
    for name, data in source.side_files.items():
        (folder / name).write_bytes(data)
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    if generation := source.generation_config:
        (folder / "generation_config.json").write_text(json.dumps(generation, indent=2) + "\n")
    source.tokenizer_files.write(folder)


def write_form(source: Pretrained, dtype: torch.dtype, folder: Path) -> None:
    """Saves the source's tensor names and untrained tensors, so that an export will not need the source."""
    source.form.write_places(folder)
    untrained = source.form.untrained(dtype, slice(None))
    if first := next(untrained, None):
        (folder / UNTRAINED).mkdir()
        _write_weights(chain([first], untrained), folder / UNTRAINED)


def _write_weights(named: NamedTensors, folder: Path) -> None:
    files = _write_files(named, folder, FILE_BYTES, writer=0)
    _write_index(_rename_files(files, 0, len(files)), folder)


def _write_files(named: NamedTensors, folder: Path, file_bytes: int, writer: int) -> list[_WeightsFile]:
    """Writes files under temporary names, because the final names count all writers' files."""
    files = []
    for number, tensors in enumerate(_split_into_files(named, file_bytes)):
        save_file(tensors, path := folder / f"{writer}-{number}", metadata={"format": "pt"})
        files.append(_WeightsFile(path, list(tensors), sum(tensor.nbytes for tensor in tensors.values())))
    return files


def _rename_files(files: list[_WeightsFile], before: int, total: int) -> list[_WeightsFile]:
    named = []
    for number, file in enumerate(files, before + 1):
        name = WEIGHTS_FILE if total == 1 else f"model-{number:05}-of-{total:05}.safetensors"
        named.append(replace(file, path=file.path.rename(file.path.with_name(name))))
    return named


def _write_index(files: list[_WeightsFile], folder: Path) -> None:
    for file in files:
        file.path.stat()  # raises if another rank wrote it elsewhere
    if len(files) > 1:
        index = {
            "metadata": {"total_size": sum(file.nbytes for file in files)},
            "weight_map": {key: file.path.name for file in files for key in file.keys},
        }
        (folder / INDEX_FILE).write_text(json.dumps(index, indent=2) + "\n")


def _split_into_files(named: NamedTensors, file_bytes: int) -> Iterator[dict[str, Tensor]]:
    """Yields one dict, refilled for each file, so that two files are never in memory together."""
    tensors: dict[str, Tensor] = {}
    used = 0
    for name, tensor in named:
        if tensors and used + tensor.nbytes > file_bytes:
            yield tensors
            tensors.clear()
            used = 0
        tensors[name] = tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)
        used += tensor.nbytes
    yield tensors
