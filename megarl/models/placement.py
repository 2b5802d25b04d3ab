"""Placements: which rank holds which part of each checkpoint tensor, in Megatron, transformers or on disk.

Every library shards a given checkpoint tensor along the same axis, so a placement is made of ranges along
that axis. Placements follow from shapes and layouts alone. SGLang's is in `serving.py`.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import accumulate, groupby, pairwise, product
from typing import Any, NamedTuple

import torch

from megarl.distributed.layout import Layout
from megarl.models.architecture import Architecture
from megarl.models.entries import INPUT, Shape, Split, TableEntry
from megarl.models.flops import products_per_token
from megarl.models.table import EMBEDDING, OUTPUT, parameter_table


class Piece(NamedTuple):
    """The range `start:stop` of a checkpoint tensor, stored at `offset` in a shard."""

    tensor: str
    start: int
    stop: int
    offset: int
    expert: int | None  # the index along a first axis that stacks experts


class Span(NamedTuple):
    """The same piece of several experts' tensors, or one piece of any other tensor."""

    tensors: tuple[str, ...]
    start: int
    stop: int
    offset: int
    first_expert: int | None  # the index of the first tensor along the axis that stacks experts

    def piece(self, number: int) -> Piece:
        expert = None if self.first_expert is None else self.first_expert + number
        return Piece(self.tensors[number], self.start, self.stop, self.offset, expert)


@dataclass(frozen=True)
class Spans(Sequence[Piece]):
    """A compact sequence of pieces. DeepSeek-V3's experts alone are 1.4 million pieces at TP 32."""

    spans: tuple[Span, ...]

    def __iter__(self) -> Iterator[Piece]:
        return (span.piece(number) for span in self.spans for number in range(len(span.tensors)))

    def __len__(self) -> int:
        return sum(len(span.tensors) for span in self.spans)

    def __getitem__(self, index: Any) -> Any:
        return self.spans[0].piece(0) if index == 0 else tuple(self)[index]


@dataclass(frozen=True)
class Shard:
    """The part of a parameter that one rank holds. Elements that no piece covers are zero padding."""

    name: str
    shape: Shape
    axis: int  # not counting the axis that stacks experts
    pieces: Sequence[Piece]  # a tuple, or `Spans`
    follows: bool = False  # must be sent together with the previous shard
    dtype: torch.dtype | None = None  # None means the dtype of the model's weights

    @property
    def spans(self) -> Sequence[Span]:
        if isinstance(self.pieces, Spans):
            return self.pieces.spans
        return [Span((piece.tensor,), *piece[1:]) for piece in self.pieces]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_stacked(self) -> bool:
        return bool(self.pieces) and self.pieces[0].expert is not None

    @cached_property
    def stride(self) -> int:
        """The number of elements for each index along the axis."""
        stacked = self.is_stacked
        return math.prod(self.shape[stacked:]) // self.shape[stacked + self.axis]

    @property
    def padded(self) -> bool:
        return sum((s.stop - s.start) * len(s.tensors) for s in self.spans) * self.stride < self.size

    def nbytes(self, weights: torch.dtype) -> int:
        return self.size * (self.dtype or weights).itemsize

    def view_of(self, piece: Piece, parameter: torch.Tensor) -> torch.Tensor:
        """The part of `parameter`, a tensor of this shard's shape, that holds `piece`."""
        matrix = parameter if piece.expert is None else parameter[piece.expert]
        return matrix.narrow(self.axis, piece.offset, piece.stop - piece.start)

    def of_variant(self, suffix: str) -> "Shard":
        """The same shard, with `suffix` added to the name of each of its tensors."""
        spans = (span._replace(tensors=_with_suffix(span.tensors, suffix)) for span in self.spans)
        return replace(self, pieces=Spans(tuple(spans)))


@lru_cache(maxsize=4096)
def _with_suffix(names: tuple[str, ...], suffix: str) -> tuple[str, ...]:
    """Cached, so that all ranks' shards of a layer's experts share one tuple."""
    return tuple(name + suffix for name in names)


@dataclass(frozen=True)
class ShardOwners:
    """A set of shards, and the ranks that each hold a copy of all of them."""

    shards: tuple[Shard, ...]
    ranks: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Placement:
    """The shards of a model on all ranks.

    In the target of a transfer, all `owners` have equally many ranks, and their n-th ranks form one replica.
    """

    owners: tuple[ShardOwners, ...]

    def shards(self, rank: int) -> list[Shard]:
        return [shard for owner in self.owners if rank in owner.ranks for shard in owner.shards]

    def rebuilt(self, change: Callable[[Shard], Iterable[Shard]]) -> "Placement":
        """A copy in which each shard is replaced by the shards that `change` returns for it."""
        owners = []
        for owner in self.owners:
            shards = tuple(new for shard in owner.shards for new in change(shard))
            owners.append(ShardOwners(shards, owner.ranks))
        return Placement(tuple(owners))


Range = tuple[str, int, int]  # a checkpoint tensor's name, and a start and stop along its axis


def padded_vocab(vocab: int, tp: int) -> int:
    """Pads the vocabulary as SGLang does, so that trainer and engine have equal shards at equal TP."""
    unit = 64 if math.ceil(vocab / 64) * 64 % tp == 0 else 64 * tp
    return math.ceil(vocab / unit) * unit


def stage_layers(model: Architecture, layout: Layout) -> list[range]:
    """The layers of each pipeline stage. The last stage gets fewer, to offset the cost of the head.

    It also gets all layers that share keys and values, since those never pass between stages.
    """
    layers, others = len(model.layers), layout.pp * layout.vpp - 1
    if not others:
        return [range(layers)]
    head = model.vocab * model.hidden * layers / products_per_token(model)

    def slowest_stage(last: int) -> float:
        return max(math.ceil((layers - last) / others), last + head)

    last = min(range(layers // (others + 1), 0, -1), key=slowest_stage)
    last = max(last, layers - min(model.key_sources, default=layers))
    ends = [math.ceil((layers - last) * stage / others) for stage in range(others + 1)]
    return [range(*pair) for pair in pairwise([*ends, layers])]


def megatron_placement(model: Architecture, layout: Layout, te: bool) -> Placement:
    """Shards are named `{chunk}.{parameter}`, where `chunk` counts a rank's interleaved stages."""
    dense: dict[tuple[int, ...], list[int]] = defaultdict(list)  # ranks, by their coordinates
    sparse: dict[tuple[int, ...], list[int]] = defaultdict(list)
    for rank in range(layout.world):
        at = layout.coordinates(rank)
        dense[at.pp, at.tp].append(rank)
        sparse[at.pp, at.ep, at.etp].append(rank)
    shards: dict[tuple[int, ...], list[Shard]] = defaultdict(list)
    for (stage, name), members in groupby(_staged(model, layout, te), lambda staged: staged[:2]):
        (chunk, pp), entries = divmod(stage, layout.pp), [entry for _, _, entry in members]
        if entries[0].expert is None:
            for tp in range(layout.tp):
                ranges = _megatron_ranges(entries[0], layout.tp, tp)
                shards[pp, tp].append(fused_shard(f"{chunk}.{name}", entries, [ranges], layout.tp))
            continue
        count = len(entries) // layout.ep
        for ep, etp in product(range(layout.ep), range(layout.etp)):
            local = entries[ep * count : (ep + 1) * count]
            shards[pp, ep, etp] += _expert_shards(f"{chunk}.{name}", local, layout.etp, etp, stacked=not te)
    owners = [ShardOwners(tuple(shards[at]), tuple(ranks)) for at, ranks in (dense | sparse).items()]
    return Placement(tuple(owner for owner in owners if owner.shards))


def transformers_placement(model: Architecture, ranks: Iterable[int]) -> Placement:
    """The parameters of transformers' model classes, whole on each of `ranks`."""
    table = parameter_table(model)
    renamed = [entry for entry in table if entry.transformers]
    shards = [shard for entry in table if not entry.transformers for shard in whole_shards(entry)]
    shards += (transformers_shard(list(run)) for _, run in groupby(renamed, lambda entry: entry.transformers))
    return Placement((ShardOwners(tuple(shards), tuple(ranks)),))


def transformers_shard(entries: Sequence[TableEntry]) -> Shard:
    """A whole parameter that transformers renames, or stacks from several experts. It is never transposed."""
    ranges = [even_ranges(entry, 1, 0) for entry in entries]
    return fused_shard(str(entries[0].transformers), entries, ranges, 1, entries[0].expert is not None)


def checkpoint_placement(model: Architecture, ranks: Iterable[int]) -> Placement:
    """The checkpoint's own tensors, whole on each of `ranks`."""
    shards = tuple(shard for entry in parameter_table(model) for shard in whole_shards(entry))
    return Placement((ShardOwners(shards, tuple(ranks)),))


def _staged(model: Architecture, layout: Layout, te: bool) -> Iterator[tuple[int, str, TableEntry]]:
    """Yields each table entry with its pipeline stage and its parameter name in that stage."""
    stages = stage_layers(model, layout)
    positions = {layer: (stage, n) for stage, layers in enumerate(stages) for n, layer in enumerate(layers)}
    last = len(stages) - 1
    for entry in parameter_table(model):
        name = entry.te if te and entry.te else entry.megatron
        if entry.layer is not None:
            stage, number = positions[entry.layer]
            yield stage, f"decoder.layers.{number}.{name}", entry
        elif entry.is_in_tower:  # whole on every rank, so that all of them can share its work
            yield from ((stage, name, entry) for stage in range(layout.pp))
        elif not name.startswith(INPUT):
            yield last, name, entry
        else:
            yield 0, name, entry
            if name == EMBEDDING and model.tied and last > 0:
                yield last, OUTPUT, entry


def _expert_shards(
    name: str, entries: Sequence[TableEntry], etp: int, rank: int, stacked: bool
) -> list[Shard]:
    ranges = [even_ranges(entry, etp, rank) for entry in entries]
    if stacked:
        return [fused_shard(name, entries, ranges, etp, stacked)]
    return [fused_shard(name.format(n), [entry], [ranges[n]], etp) for n, entry in enumerate(entries)]


def even_ranges(entry: TableEntry, size: int, rank: int) -> list[Range]:
    """The ranges of the entry's tensors that `rank` holds when they are sharded evenly over `size` ranks."""
    ranges: list[Range] = []
    for number, (tensor, shape) in enumerate(entry.tensors.items()):
        if entry.sections and size > 1 and number == 0:
            for start, stop in pairwise([0, *accumulate(entry.sections)]):
                part = (stop - start) // size
                ranges.append((tensor, start + rank * part, start + (rank + 1) * part))
            continue
        length = shape[entry.axis]
        part = (padded_vocab(length, size) if entry.split is Split.VOCAB else length) // size
        start, stop = (0, length) if entry.split is Split.NONE else (rank * part, (rank + 1) * part)
        ranges.append((tensor, min(start, length), min(stop, length)))
    return ranges


def _megatron_ranges(entry: TableEntry, tp: int, rank: int) -> list[Range]:
    """QKV is laid out KV head by KV head (its queries, key and value), then cut into equal parts."""
    if entry.split is not Split.QKV:
        return even_ranges(entry, tp, rank)
    part = sum(shape[0] for shape in entry.tensors.values()) // tp
    ranges, offset = [], -rank * part
    for head in range(entry.kv_heads):
        for tensor, start, stop in even_ranges(entry, entry.kv_heads, head):
            first, last = max(start, start - offset), min(stop, start - offset + part)
            if first < last:
                ranges.append((tensor, first, last))
            offset += stop - start
    return ranges


def fused_shard(
    name: str, entries: Sequence[TableEntry], ranges: Sequence[list[Range]], tp: int, stacked: bool = False
) -> Shard:
    """Concatenates ranges into one shard. With `stacked`, `ranges` has a list for each expert."""
    entry, pieces = entries[0], []
    for number, parts in enumerate(ranges):
        offset = 0
        for tensor, start, stop in parts:
            if start < stop:
                pieces.append(Piece(tensor, start, stop, offset, number if stacked else None))
            offset += stop - start
    shape = list(next(iter(entry.tensors.values())))
    shape[entry.axis] = padded_vocab(shape[0], tp) // tp if entry.split is Split.VOCAB else offset
    return Shard(name, (len(entries), *shape) if stacked else tuple(shape), entry.axis, tuple(pieces))


def whole_shards(entry: TableEntry) -> Iterator[Shard]:
    """Yields an unsharded `Shard` for each of the entry's tensors.

    `follows` is set because SGLang 1.0.1 fuses latent attention's down projections only if one call has both.
    """
    for number, (tensor, shape) in enumerate(entry.tensors.items()):
        pieces = (Piece(tensor, 0, shape[entry.axis], 0, None),)
        yield Shard(tensor, shape, entry.axis, pieces, follows=number > 0 and entry.split is Split.NONE)
