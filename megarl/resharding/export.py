"""Writes sharded weights as a Hugging Face folder, one file's worth in memory at a time."""

import copy
import json
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import chain
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from megarl.models.form import UNTRAINED, NamedTensors, StoredForm
from megarl.models.lora.files import write_adapter
from megarl.models.placement import checkpoint_placement
from megarl.models.pretrained import INDEX_FILE, WEIGHTS_FILE, Pretrained
from megarl.resharding.transfer import ShardedWeights, Tensors, carve

FILE_BYTES = 2 << 30


def export_model(
    weights: ShardedWeights,
    source: Pretrained,
    folder: Path,
    file_bytes: int = FILE_BYTES,
    notes: Mapping[str, str] | None = None,
) -> None:
    """All ranks call this, and rank 0 writes. `notes` are further small files, by name."""
    target = checkpoint_placement(source.architecture, [0])
    target = source.adapter.merging(target) if source.adapter else target
    buckets = weights.stream(target, partial(carve, weights.allocate(target)))
    if weights.job.rank != 0:
        for _ in buckets:
            pass
        return
    write_model(buckets, weights.dtype, source, source.form, folder, file_bytes, notes)


def export_adapter(weights: ShardedWeights, source: Pretrained, folder: Path) -> None:
    """All ranks call this, and rank 0 writes."""
    assert source.adapter
    factors = weights.copy_to_host(source.adapter.whole([0]))
    if weights.job.rank == 0:
        with _replacing(folder) as unfinished:
            write_adapter(source.adapter, factors, source.address, unfinished, source.is_wrapped)


def write_model(
    buckets: Iterable[Tensors],
    dtype: torch.dtype,
    source: Pretrained,
    form: StoredForm,
    folder: Path,
    file_bytes: int = FILE_BYTES,
    notes: Mapping[str, str] | None = None,
) -> None:
    with _replacing(folder) as unfinished:
        write_description(source, dtype, unfinished)
        for name, text in (notes or {}).items():
            (unfinished / name).write_text(text)
        trained = (each for bucket in buckets for each in bucket.items())
        _write_weights(form.arrange(trained, dtype), unfinished, file_bytes)


@contextmanager
def _replacing(folder: Path) -> Iterator[Path]:
    """The folder appears, or replaces an older one, only when it is whole."""
    unfinished, old = (folder.with_name(f".{folder.name}.{kind}") for kind in ("partial", "old"))
    for leftover in (unfinished, old):
        shutil.rmtree(leftover, ignore_errors=True)
    yield unfinished
    if folder.exists():
        folder.rename(old)
    unfinished.rename(folder)
    shutil.rmtree(old, ignore_errors=True)


def write_description(source: Pretrained, dtype: torch.dtype, folder: Path) -> None:
    """All of a Hugging Face folder but the weights."""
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
    """With it and a description, a checkpoint can be exported without the source."""
    source.form.write_places(folder)
    untrained = source.form.untrained(dtype)
    if first := next(untrained, None):
        (folder / UNTRAINED).mkdir()
        _write_weights(chain([first], untrained), folder / UNTRAINED, FILE_BYTES)


def _write_weights(named: NamedTensors, folder: Path, file_bytes: int) -> None:
    contents, total = [], 0
    for number, tensors in enumerate(_files(named, file_bytes)):
        save_file(tensors, folder / str(number), metadata={"format": "pt"})
        contents.append(list(tensors))
        total += sum(tensor.nbytes for tensor in tensors.values())
    if len(contents) == 1:
        (folder / "0").rename(folder / WEIGHTS_FILE)
        return
    files: dict[str, str] = {}
    for number, names in enumerate(contents):
        file = f"model-{number + 1:05}-of-{len(contents):05}.safetensors"
        (folder / str(number)).rename(folder / file)
        files |= dict.fromkeys(names, file)
    index = {"metadata": {"total_size": total}, "weight_map": files}
    (folder / INDEX_FILE).write_text(json.dumps(index, indent=2) + "\n")


def _files(named: NamedTensors, file_bytes: int) -> Iterator[dict[str, Tensor]]:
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
