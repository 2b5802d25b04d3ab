"""Turns a checkpoint into a Hugging Face folder, in one process and a tensor at a time."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor

from megarl.checkpoints.adapter import open_base
from megarl.checkpoints.folders import damage, newest_whole
from megarl.checkpoints.state import MODEL, STATE_FILE, State, open_tensors
from megarl.compat.dist_checkpoint import Reader, TensorSlice
from megarl.errors import UserError
from megarl.models.entries import Shape
from megarl.models.form import StoredForm
from megarl.models.lora.adapter import A, B
from megarl.models.lora.files import write_adapter
from megarl.models.placement import checkpoint_placement
from megarl.models.pretrained import Pretrained
from megarl.models.table import parameter_table
from megarl.resharding.export import write_model


def export_checkpoint(
    run: Path, out: Path, base_path: str | None = None, precision: str | None = None
) -> Path:
    """`run` is a run's folder, for its newest checkpoint, or a checkpoint. Returns the one used."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} already exists; name a new folder")
    checkpoint = (
        run if (run / STATE_FILE).exists() else newest_whole(run / "checkpoints") or newest_whole(run)
    )
    if checkpoint is None:
        raise UserError(f"there is no checkpoint in {run}")
    if checkpoint == run and (problem := damage(checkpoint)):
        raise UserError(f"{checkpoint} is damaged: {problem}")
    source, reader = Pretrained(str(checkpoint / MODEL)), open_tensors(checkpoint)
    dtype, actor = getattr(torch, precision or State.read(checkpoint).dtype), _actor_in(reader, checkpoint)

    def read(shapes: Mapping[str, Shape]) -> dict[str, Tensor]:
        found = {name: torch.empty(shape) for name, shape in shapes.items()}
        reader.fill(
            [TensorSlice(f"{actor}/weight/{n}", t.shape, (0,) * t.dim(), t) for n, t in found.items()]
        )
        return {name: tensor.to(dtype) for name, tensor in found.items()}

    base = open_base(checkpoint, base_path)
    if base and base.adapter:
        factors = read(base.adapter.shapes)
        write_model(_merged(base, factors, dtype), dtype, source, base.form, out.resolve())
        write_adapter(base.adapter, factors, base.address, out / "adapter", base.is_wrapped)
    else:
        tensors = (read(entry.tensors) for entry in parameter_table(source.architecture))
        write_model(tensors, dtype, source, StoredForm.read(checkpoint / MODEL), out.resolve())
    return checkpoint


def _merged(
    base: Pretrained, factors: Mapping[str, Tensor], dtype: torch.dtype
) -> Iterator[dict[str, Tensor]]:
    adapter = base.adapter
    assert adapter
    for shard in checkpoint_placement(base.architecture, [0]).shards(0):
        name, weight = shard.name, torch.empty(shard.shape, dtype=dtype)
        base.load([shard], {name: weight})
        if name in adapter.targets:
            owner = name if name + A in factors else adapter.owners(adapter.entries[name])[0]
            weight = weight.float() + adapter.scale * factors[name + B].float() @ factors[owner + A].float()
        yield {name: weight.to(dtype)}


def _actor_in(reader: Reader, checkpoint: Path) -> str:
    """Under whatever name the loop saved it. A critic is known by its value head."""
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
