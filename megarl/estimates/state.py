"""The bytes of a trained model's weights, gradients and optimizer state on one rank."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from functools import cache

from megarl.distributed.layout import Layout
from megarl.models.adapter import Adapter
from megarl.models.architecture import Architecture
from megarl.models.entries import Split
from megarl.models.placement import padded_vocab, stage_layers
from megarl.models.table import parameter_table

ADAM_BYTES = {2: 12, 4: 8}  # per parameter, by dtype size: two moments, and in bf16 a master weight

_Counts = Counter[tuple[int | None, str]]  # parameter counts, by layer and by how they are sharded


@dataclass(frozen=True)
class ModelMemory:
    """The bytes of one model on one rank."""

    weights: float
    gradients: float
    optimizer: float


def model_state(model: Architecture, layout: Layout, pp_rank: int, width: int) -> ModelMemory:
    first, last, outside = pp_rank == 0, pp_rank == layout.pp - 1, 0.0
    embedding = padded_vocab(model.vocab, layout.tp) / layout.tp * model.hidden
    if first:
        outside += embedding
    if last:  # the final norm and the head
        outside += model.hidden + (0 if first and model.tied else embedding)
    return _state_of(_layer_parameters(model), model, layout, pp_rank, width, outside)


def adapted_state(adapter: Adapter, layout: Layout, pp_rank: int, width: int) -> ModelMemory:
    """With LoRA, the base model has weights, but no gradients or optimizer state."""
    factors = _state_of(_layer_parameters(adapter), adapter.model, layout, pp_rank, width)
    base = model_state(adapter.model, layout, pp_rank, width)
    return replace(factors, weights=factors.weights + base.weights)


def _state_of(
    counts: _Counts, model: Architecture, layout: Layout, pp_rank: int, width: int, outside_layers: float = 0
) -> ModelMemory:
    layers = [layer for stage in stage_layers(model, layout)[pp_rank :: layout.pp] for layer in stage]
    dense = sum(counts[layer, "whole"] + counts[layer, "split"] / layout.tp for layer in layers)
    experts = sum(counts[layer, "experts"] for layer in layers) / (layout.ep * layout.etp)
    dense += outside_layers
    owned = dense / (layout.dp * layout.cp) + experts / (layout.world / (layout.pp * layout.ep * layout.etp))
    return ModelMemory(width * (dense + experts), 4 * (dense + experts), ADAM_BYTES[width] * owned)


@cache
def _layer_parameters(model: Architecture | Adapter) -> _Counts:
    counts: _Counts = Counter()
    for entry in model.table if isinstance(model, Adapter) else parameter_table(model):
        kind = "experts" if entry.expert is not None else "whole" if entry.split is Split.NONE else "split"
        counts[entry.layer, kind] += sum(map(math.prod, entry.tensors.values()))
    return counts
