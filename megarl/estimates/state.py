"""The bytes of a trained model's weights, gradients and optimizer state on one rank."""

import math
from collections import Counter
from dataclasses import dataclass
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


def model_state(
    model: Architecture, layout: Layout, pp_rank: int, width: int, adapter: Adapter | None = None
) -> ModelMemory:
    layers = [layer for stage in stage_layers(model, layout)[pp_rank :: layout.pp] for layer in stage]
    dense, experts = _held(_layer_parameters(model), layers, layout)
    embedding = padded_vocab(model.vocab, layout.tp) / layout.tp * model.hidden
    dense += sum(math.prod(shape) for _, shape in model.tower)  # a trained tower is whole on every rank
    if pp_rank == 0:
        dense += embedding
        for entry in (entry for block in model.blocks for entry in block.input_entries()):
            dense += sum(map(math.prod, entry.tensors.values())) / (
                1 if entry.split is Split.NONE else layout.tp
            )
    if pp_rank == layout.pp - 1:  # the final norm and the head
        dense += model.hidden + (0 if model.scores or (pp_rank == 0 and model.tied) else embedding)
    frozen = dense + experts if adapter else 0  # LoRA's base has weights, but no gradients or optimizer state
    if adapter:
        dense, experts = _held(_layer_parameters(adapter), layers, layout)
    owned = dense / (layout.dp * layout.cp) + experts / (layout.world / (layout.pp * layout.ep * layout.etp))
    return ModelMemory(width * (frozen + dense + experts), 4 * (dense + experts), ADAM_BYTES[width] * owned)


def _held(counts: _Counts, layers: list[int], layout: Layout) -> tuple[float, float]:
    """The dense parameters and the experts' parameters that one rank holds of `layers`."""
    dense = sum(counts[layer, "whole"] + counts[layer, "split"] / layout.tp for layer in layers)
    return dense, sum(counts[layer, "experts"] for layer in layers) / (layout.ep * layout.etp)


@cache
def _layer_parameters(model: Architecture | Adapter) -> _Counts:
    counts: _Counts = Counter()
    for entry in model.table if isinstance(model, Adapter) else parameter_table(model):
        kind = "experts" if entry.expert is not None else "whole" if entry.split is Split.NONE else "split"
        counts[entry.layer, kind] += sum(map(math.prod, entry.tensors.values()))
    return counts
