"""How an SGLang replica shards a model over its ranks, and which parameters it holds in FP8."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import groupby

from megarl.config.engine import EngineLayout
from megarl.models.architecture import Architecture, EmbeddingSharding
from megarl.models.entries import INPUT, Split, TableEntry
from megarl.models.fp8 import BLOCK, scale_shape
from megarl.models.placement import Placement, Shard, ShardOwners, Span, Spans, even_ranges, fused_shard
from megarl.models.table import parameter_table

# The first two have few rows, and SGLang would only dequantise the third again. Routers are also left out.
_NEVER_QUANTIZED = ("_gate.weight", "in_proj_ba.weight", "kv_b_proj.weight")


@dataclass(frozen=True, eq=False)
class ServedParameter:
    """A parameter of SGLang's model, and the table entries that it is made of."""

    name: str
    entries: tuple[TableEntry, ...]  # one, or one for each expert

    @property
    def kind(self) -> str:
        """The name without its layer prefix."""
        return re.sub(r"^model\.layers\.\d+\.", "", self.name)

    @property
    def layer(self) -> int | None:
        return self.entries[0].layer

    @property
    def tensors(self) -> list[str]:
        return [tensor for entry in self.entries for tensor in entry.tensors]


@cache
def served_parameters(model: Architecture) -> tuple[ServedParameter, ...]:
    entries = (part for entry in parameter_table(model) for part in _as_sglang_fuses(entry))
    runs = groupby(entries, lambda entry: entry.sglang)
    return tuple(ServedParameter(name.replace(model.sglang.omits, ""), tuple(run)) for name, run in runs)


def sglang_placement(
    model: Architecture, layout: EngineLayout, ranks: range, parameters: Sequence[ServedParameter] = ()
) -> Placement:
    """SGLang's unquantised shards of `parameters` (default: all). Every `layout.tp` ranks are a replica."""
    parameters = parameters or served_parameters(model)
    by_parameter = [shards_by_rank(parameter, model, layout) for parameter in parameters]
    by_rank = enumerate(zip(*by_parameter, strict=True))
    return Placement(tuple(ShardOwners(shards, tuple(ranks[rank :: layout.tp])) for rank, shards in by_rank))


def shards_by_rank(parameter: ServedParameter, model: Architecture, layout: EngineLayout) -> list[Shard]:
    entry = parameter.entries[0]
    if entry.expert is not None:
        return list(_expert_shards(parameter, layout))
    parts = layout.attention_tp if entry.is_in_attention else layout.tp
    if entry.split is Split.VOCAB and entry.megatron.startswith(INPUT):
        parts, embedding = layout.attention_tp, model.sglang.embedding
        if embedding is EmbeddingSharding.WHOLE_AND_UNPADDED:
            entry = replace(entry, split=Split.NONE)
        elif embedding is EmbeddingSharding.WHOLE_UNDER_ATTENTION_DP and layout.attention_dp > 1:
            parts = 1
    if entry.split is Split.NONE:
        parts = 1
    distinct = []
    for part in range(parts):
        if entry.split is Split.QKV:
            distinct.append(_qkv_shard(parameter, parts, part))
        else:
            distinct.append(fused_shard(parameter.name, [entry], [even_ranges(entry, parts, part)], parts))
    return distinct * (layout.tp // parts)


def _qkv_shard(parameter: ServedParameter, parts: int, part: int) -> Shard:
    """SGLang always has rows for keys and values. Keys fill those of missing values, and else zeros do."""
    (entry,), kv_parts = parameter.entries, min(parts, parameter.entries[0].kv_heads)  # KV heads may repeat
    queries = even_ranges(entry, parts, part)[0]
    others = even_ranges(entry, kv_parts, part * kv_parts // parts)[1:]
    shard = fused_shard(parameter.name, [entry], [[queries, *(2 * others)[:2]]], parts)
    padding = 0 if others else 2 * entry.kv_heads // kv_parts * entry.head_dim
    return replace(shard, shape=(shard.shape[0] + padding, *shard.shape[1:]))


@cache
def quantized_parameters(model: Architecture, layout: EngineLayout) -> tuple[ServedParameter, ...]:
    """The linear layers whose shards consist of whole FP8 blocks. All others keep the model's dtype."""
    if not layout.fp8:
        return ()
    linears = (p for p in linear_parameters(model) if not p.entries[0].is_router)
    allowed = (p for p in linears if not p.name.endswith(_NEVER_QUANTIZED))
    return tuple(parameter for parameter in allowed if _has_whole_blocks(parameter, model, layout))


def weight_bytes(model: Architecture, layout: EngineLayout, width: int) -> int:
    """The bytes of weights on each rank. `width` is the bytes of an unquantised number."""
    return sum(shard_bytes(model, layout, width).values())


@cache
def shard_bytes(model: Architecture, layout: EngineLayout, width: int) -> Mapping[ServedParameter, int]:
    """The bytes of each parameter's shard on one rank, with its FP8 scales."""
    quantized, sizes = set(quantized_parameters(model, layout)), {}
    for parameter in served_parameters(model):
        shard = shards_by_rank(parameter, model, layout)[0]
        scales = 4 * math.prod(scale_shape(shard.shape, (BLOCK, BLOCK)))
        sizes[parameter] = shard.size + scales if parameter in quantized else shard.size * width
    return sizes


def linear_parameters(model: Architecture) -> list[ServedParameter]:
    """The matrices inside layers."""
    return [parameter for parameter in served_parameters(model) if parameter.entries[0].is_linear]


def _has_whole_blocks(parameter: ServedParameter, model: Architecture, layout: EngineLayout) -> bool:
    """Whether the shards end on block boundaries. Only an unsharded matrix's last rows may fall short."""
    entry, shard = parameter.entries[0], shards_by_rank(parameter, model, layout)[0]
    lengths = [span.stop - span.start for span in shard.spans]
    shapes = list(entry.tensors.values())
    if entry.split is Split.NONE or (entry.split is Split.ROWS and [shard.shape] == shapes):
        lengths.pop()
    inputs = [] if shard.shape[-1] == model.hidden and not shard.axis else [shard.shape[-1]]
    return all(size % BLOCK == 0 for size in (*lengths, *entry.sections, *inputs))


def _expert_shards(parameter: ServedParameter, layout: EngineLayout) -> Iterator[Shard]:
    entry, count = parameter.entries[0], len(parameter.entries) // layout.ep
    shape = list(next(iter(entry.tensors.values())))
    # Each rank adds the bias of its output, so only the first of an expert's ranks may have it.
    holders = 1 if parameter.name.endswith("w2_weight_bias") else layout.expert_tp
    length = shape[entry.axis] // holders
    shape[entry.axis] = length * len(entry.tensors)
    for first in range(0, len(parameter.entries), count):
        projections = list(zip(*(e.tensors for e in parameter.entries[first : first + count]), strict=True))
        for start in range(0, length * holders, length):
            spans = (Span(names, start, start + length, n * length, 0) for n, names in enumerate(projections))
            yield Shard(parameter.name, (count, *shape), entry.axis, Spans(tuple(spans)))
        yield from [Shard(parameter.name, (count, *shape), entry.axis, ())] * (layout.expert_tp - holders)


def _as_sglang_fuses(entry: TableEntry) -> Sequence[TableEntry]:
    """Splits an entry whose tensors SGLang keeps in several parameters."""
    if not entry.sglang_apart:
        return [entry]
    parts, apart = [], entry.sglang_apart
    for name, run in groupby(entry.tensors.items(), lambda item: apart.get(item[0], entry.sglang)):
        sections = entry.sections if name == entry.sglang else ()
        parts.append(replace(entry, sglang=name, tensors=dict(run), sections=sections))
    return parts
