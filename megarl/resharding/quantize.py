"""Block FP8 for an engine. Each trainer rank quantises its own shards, which halves the bytes sent.

A target asks for a tensor's FP8 values and scales under names of their own. They are the same bytes at
every layout: where a block straddles shards, the ranks first agree on its largest magnitude.
"""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

import torch
import torch.distributed as dist
from torch import Tensor

from megarl.distributed.ranks import Job
from megarl.models import fp8
from megarl.models.entries import Shape
from megarl.models.placement import Piece, Placement, Shard, Spans

_VALUES = "_fp8"  # the suffix that names a tensor's quantised values


def in_fp8(target: Placement, names: Collection[str]) -> Placement:
    """Asks for the named shards in FP8, each followed by its scales. They must consist of whole blocks."""

    def with_scales(shard: Shard) -> list[Shard]:
        if shard.name not in names:
            return [shard]
        spans = tuple(
            span._replace(start=_blocks(span.start), stop=_blocks(span.stop), offset=_blocks(span.offset))
            for span in shard.of_variant(fp8.SCALE_SUFFIX).spans
        )
        name, shape = shard.name + fp8.SCALE_SUFFIX, fp8.scale_shape(shard.shape, (fp8.BLOCK, fp8.BLOCK))
        scales = Shard(name, shape, shard.axis, Spans(spans), follows=True, dtype=torch.float32)
        return [replace(shard.of_variant(_VALUES), dtype=fp8.DTYPE), scales]

    return target.rebuilt(with_scales) if names else target


class Quantizer:
    """Adds to a source the FP8 tensors that `target` asks for. A scale stays with its block's start."""

    def __init__(self, source: Placement, target: Placement) -> None:
        shards = (shard for owner in target.owners for shard in owner.shards if shard.dtype == fp8.DTYPE)
        asked = {span.tensors for shard in shards for span in shard.spans}
        self._wanted = {tensor.removesuffix(_VALUES) for tensors in asked for tensor in tensors}
        self._source = source
        self.placement = source.rebuilt(self._with_quantized) if asked else source
        self._straddled = self._straddled_tensors() if asked else {}

    def quantize(self, tensors: Mapping[str, Tensor], job: Job) -> dict[str, Tensor]:
        """This rank's quantised shards of `placement`. All ranks that train call this together."""
        shards = self._source.shards(job.rank) if self._wanted else []
        pieces = [(shard, p) for shard in shards for p in shard.pieces if p.tensor in self._wanted]
        shared_maxima = self._agree_on_maxima(pieces, tensors, job) if shards and self._straddled else {}
        quantized = {}
        for shard, piece in pieces:
            values, corner = _values_and_corner(shard, piece, tensors)
            if piece.tensor in shared_maxima:
                maxima = _blocks_of(shared_maxima[piece.tensor], shard.axis, piece)
            else:
                maxima = fp8.block_maxima(values, corner)
            scales = fp8.scales_for(maxima)
            quantized[_name(piece, _VALUES)] = fp8.quantize(values, scales, corner)
            skipped = int(piece.start % fp8.BLOCK > 0)  # a block that starts in another shard
            owned = scales[:, skipped:] if shard.axis else scales[skipped:]
            quantized[_name(piece, fp8.SCALE_SUFFIX)] = owned
        return quantized

    def _agree_on_maxima(
        self, pieces: list[tuple[Shard, Piece]], tensors: Mapping[str, Tensor], job: Job
    ) -> dict[str, Tensor]:
        """All-reduces the block maxima of every tensor that has a block across two shards."""
        sizes = list(map(math.prod, self._straddled.values()))
        flat = torch.zeros(sum(sizes), device=job.device)
        parts = zip(self._straddled.items(), flat.split(sizes), strict=True)
        maxima = {tensor: part.view(shape) for (tensor, shape), part in parts}
        for shard, piece in pieces:
            if piece.tensor in maxima:
                blocks = _blocks_of(maxima[piece.tensor], shard.axis, piece)
                blocks.clamp_(min=fp8.block_maxima(*_values_and_corner(shard, piece, tensors)))
        dist.all_reduce(flat, dist.ReduceOp.MAX)  # the default group holds the trainers alone; see `Job`
        return maxima

    def _with_quantized(self, shard: Shard) -> Iterator[Shard]:
        pieces = [piece for piece in shard.pieces if piece.tensor in self._wanted]
        if len(pieces) < len(shard.pieces):
            yield shard
        for piece in pieces:
            other = shard.shape[-1 - shard.axis]
            yield _virtual_shard(piece, _VALUES, shard.axis, piece.start, piece.stop, other)
            in_blocks = map(_blocks, (piece.start, piece.stop, other))
            yield _virtual_shard(piece, fp8.SCALE_SUFFIX, shard.axis, *in_blocks)

    def _straddled_tensors(self) -> dict[str, Shape]:
        """The tensors that have a block across shards, with the shapes of their scales."""
        pieces = [(s, piece) for owner in self._source.owners for s in owner.shards for piece in s.pieces]
        straddled = {piece.tensor for _, piece in pieces if piece.start % fp8.BLOCK} & self._wanted
        shapes: dict[str, Shape] = dict.fromkeys(sorted(straddled), ())
        for shard, (tensor, _, stop, _, _) in pieces:
            if tensor in shapes:
                shape = _matrix(shard.axis, _blocks(stop), _blocks(shard.shape[-1 - shard.axis]))
                shapes[tensor] = max(shapes[tensor], shape)
        return shapes


def _blocks(length: int) -> int:
    return -(-length // fp8.BLOCK)


def _matrix(axis: int, length: int, other: int) -> Shape:
    return (other, length) if axis else (length, other)


def _name(piece: Piece, suffix: str) -> str:
    return f"{piece.tensor}[{piece.start}:]{suffix}"


def _virtual_shard(piece: Piece, suffix: str, axis: int, start: int, stop: int, other: int) -> Shard:
    pieces = (Piece(piece.tensor + suffix, start, stop, 0, None),) if start < stop else ()
    return Shard(_name(piece, suffix), _matrix(axis, stop - start, other), axis, pieces)


def _values_and_corner(shard: Shard, piece: Piece, tensors: Mapping[str, Tensor]) -> tuple[Tensor, Shape]:
    return shard.view_of(piece, tensors[shard.name]), _matrix(shard.axis, piece.start, 0)


def _blocks_of(by_block: Tensor, axis: int, piece: Piece) -> Tensor:
    """Narrows a tensor's per-block values to the blocks that overlap `piece`."""
    first = piece.start // fp8.BLOCK
    return by_block.narrow(axis, first, _blocks(piece.stop) - first)
