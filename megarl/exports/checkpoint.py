"""`megarl export`: converts a checkpoint to a Hugging Face folder, in one process, a tensor at a time."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from torch import Tensor

from megarl.chat.dialects import Unreadable
from megarl.checkpoints.folders import find_checkpoint
from megarl.checkpoints.state import ADAPTER_FILE, MODEL, State, open_tensors
from megarl.compat.dist_checkpoint import Reader, TensorSlice
from megarl.errors import RunError, UserError, is_full_disk
from megarl.lora.peft import PeftAdapter
from megarl.models.adapter import A, B, loses_update, rounding_of
from megarl.models.entries import Shape
from megarl.models.form import StoredForm
from megarl.models.placement import checkpoint_placement
from megarl.models.pretrained import Pretrained
from megarl.models.table import parameter_table
from megarl.processes.claimed_folder import claimed_folder
from megarl.resharding.export import write_model
from megarl.vision.families import open_vision, train_tower


def export_checkpoint(
    run: Path, out: Path, base_path: str | None, precision: str | None, only_adapter: bool = False
) -> Path:
    """Exports `run`, a checkpoint or a run folder's newest one. Returns the checkpoint's path."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} already exists; name a new folder")
    checkpoint = find_checkpoint(run)
    source, reader = Pretrained(str(checkpoint / MODEL)), open_tensors(checkpoint)
    train_dtype, actor = getattr(torch, State.read(checkpoint).dtype), _find_actor(reader, checkpoint)
    with suppress(Unreadable):
        vision = open_vision(source, {})
        if f"{actor}/weight/{next(iter(vision.shapes))}" in reader.metadata.state_dict_metadata:
            train_tower(source, vision)
    dtype = getattr(torch, precision) if precision else train_dtype

    def read(shapes: Mapping[str, Shape]) -> dict[str, Tensor]:
        tensors = {name: torch.empty(shape) for name, shape in shapes.items()}
        slices = [TensorSlice(f"{actor}/weight/{n}", t.shape, (0,) * t.dim(), t) for n, t in tensors.items()]
        reader.fill(slices)
        return {name: tensor.to(dtype) for name, tensor in tensors.items()}

    base = _open_base(checkpoint, base_path, source)
    with _atomic_folder(out.resolve()) as folder:
        if base and base.adapter:
            factors = read(base.adapter.shapes)
            if not only_adapter:
                output = dtype if precision or not _loses_update(base, factors, dtype) else torch.float32
                merged = (
                    {name: (weight if update is None else weight.float() + update).to(output)}
                    for name, weight, update in _weights_and_updates(base, factors, dtype)
                )
                write_model(merged, output, source, base.form, folder)
            template = source.tokenizer.chat_template
            changed = None if template == base.tokenizer.chat_template else str(template)
            base.adapter.write(factors, base.address, folder / "adapter", base.trunk, changed)
        else:
            tensors = (read(entry.tensors) for entry in parameter_table(source.architecture))
            write_model(tensors, dtype, source, StoredForm.read(checkpoint / MODEL), folder)
    return checkpoint


@contextmanager
def _atomic_folder(out: Path) -> Iterator[Path]:
    try:
        with claimed_folder(out.parent, ".megarl-export-") as staging:
            yield staging / "model"
            (staging / "model").rename(out)
    except Exception as error:
        if is_full_disk(error):
            raise RunError(f"the disk is full, so {out} was not written") from error
        raise


def _loses_update(base: Pretrained, factors: Mapping[str, Tensor], dtype: torch.dtype) -> bool:
    """Whether rounding the merged weights to `dtype` would lose too much of the adapter's update."""
    if dtype == torch.float32:
        return False
    sums: Counter[str] = Counter()
    for _, weight, update in _weights_and_updates(base, factors, dtype):
        if update is not None:
            sums.update(rounding_of(weight, update))
    return bool(sums) and loses_update(**sums)


def _weights_and_updates(
    base: Pretrained, factors: Mapping[str, Tensor], dtype: torch.dtype
) -> Iterator[tuple[str, Tensor, Tensor | None]]:
    """Yields each tensor's name, its base weight in `dtype`, and the adapter's fp32 update or None."""
    adapter = base.adapter
    assert adapter
    for shard in checkpoint_placement(base.architecture, [0]).shards(0):
        name, weight, update = shard.name, torch.empty(shard.shape, dtype=dtype), None
        base.load([shard], {name: weight})
        weight = factors.get(name, weight)  # a reward model's head
        if name in adapter.targets:
            owner = name if name + A in factors else adapter.owners(adapter.entries[name])[0]
            update = adapter.scale * factors[name + B].float() @ factors[owner + A].float()
        yield name, weight, update


def _find_actor(reader: Reader, checkpoint: Path) -> str:
    """Returns the name under which the loop saved the actor. A critic is recognised by its value head."""
    keys = reader.metadata.state_dict_metadata
    learners = {key.partition("/")[0] for key in keys}
    actors = sorted(name for name in learners if f"{name}/weight/value_head.weight" not in keys)
    if "actor" in actors:
        return "actor"
    if not actors:
        raise UserError(f"{checkpoint} holds no actor")
    if len(actors) > 1:
        raise UserError(f"{checkpoint} holds the actors {actors}; only one named `actor` could be exported")
    return actors[0]


def _open_base(checkpoint: Path, base_path: str | None, trained: Pretrained) -> Pretrained | None:
    """Opens an adapter checkpoint's base model, with `adapter` set. None for a full-model checkpoint."""
    if not (checkpoint / ADAPTER_FILE).exists():
        return None
    adapter_config = json.loads((checkpoint / ADAPTER_FILE).read_bytes())
    address, digest = adapter_config.pop("base"), adapter_config.pop("digest")
    try:
        base = Pretrained(base_path or address)
    except UserError as error:
        problem = f"{checkpoint} holds an adapter, and needs its base"
        raise UserError(f"{problem}; name it with --base: {error}") from error
    if trained.architecture.scores:
        base.describe(trained.raw_config)
    if base.fine_digest != digest:
        raise UserError(f"{base.name} does not hold the weights on which {checkpoint} was trained")
    base.adapter = PeftAdapter(base.architecture, frozenset(adapter_config.pop("targets")), **adapter_config)
    return base
