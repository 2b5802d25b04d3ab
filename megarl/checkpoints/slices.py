"""Describes an optimizer's shards as slices of the Hugging Face tensors.

So a checkpoint depends neither on the layout nor on Megatron's names, fusing and padding.
"""

import math
from collections.abc import Iterator
from itertools import groupby, pairwise

from torch import Tensor

from megarl.compat.dist_checkpoint import TensorSlice
from megarl.models.entries import Shape, Split
from megarl.models.placement import Piece, Shard
from megarl.models.table import OUTPUT, parameter_table
from megarl.workers.learner import Learner

SLICE_BYTES = 64 << 20  # the writer holds a few copies of one slice


def learner_slices(name: str, learner: Learner) -> list[TensorSlice]:
    """Views of this rank's master weights and moments, under keys like `actor/exp_avg/model.norm.weight`."""
    model, mesh = learner.source.architecture, learner.mesh
    table = learner.source.adapter.table if learner.source.adapter else parameter_table(model)
    shapes = {tensor: shape for entry in table for tensor, shape in entry.tensors.items()}
    split = {tensor for entry in table if entry.split is not Split.NONE for tensor in entry.tensors}
    shards = {shard.name: shard for shard in learner.placement.shards(mesh.rank)}
    names = {parameter: local_name for local_name, parameter in learner.parameters.items()}
    slices = []
    for parameter, start, states in learner.optimizer.owned():
        if (shard := shards.get(names[parameter])) is None:  # the value head, which is in no table
            tensor = names[parameter].partition(".")[2]
            shapes[tensor] = shape = tuple(parameter.shape)
            shard = Shard(tensor, shape, 0, (Piece(tensor, 0, shape[0], 0, None),))
        # A replicated tensor is written only by the rank with its first copy.
        on_every_tp_rank = not any(piece.tensor in split for piece in shard.pieces)
        is_copy = mesh.at.tp > 0 if on_every_tp_rank else model.tied and shard.name.endswith(OUTPUT)
        is_copy = getattr(parameter, "is_copy", is_copy)  # a vision tower, or an expert's factor under ETP
        for kind, flat in states.items():
            for tensor, offsets, data in _cut(shard, start, flat.detach()):
                key, rows = f"{name}/{kind}/{tensor}", max(1, SLICE_BYTES // data[0].nbytes)
                for row in range(0, len(data), rows):
                    shifted = (offsets[0] + row, *offsets[1:])
                    slices.append(TensorSlice(key, shapes[tensor], shifted, data[row : row + rows], is_copy))
    return slices


def _cut(shard: Shard, start: int, flat: Tensor) -> Iterator[tuple[str, Shape, Tensor]]:
    """Splits `flat`, the shard's elements from `start` on, into (tensor name, offsets in it, view)."""
    if shard.is_stacked:
        yield from _cut_experts(shard, start, flat)
        return
    for offsets, data in _rectangles(shard.shape, start, flat):
        begin = offsets[shard.axis]
        for piece in shard.pieces:
            low = max(begin, piece.offset)
            high = min(begin + data.shape[shard.axis], piece.offset + piece.stop - piece.start)
            if low < high:
                shifted = list(offsets)
                shifted[shard.axis] = piece.start + low - piece.offset
                yield piece.tensor, tuple(shifted), data.narrow(shard.axis, low - begin, high - low)


def _cut_experts(shard: Shard, start: int, flat: Tensor) -> Iterator[tuple[str, Shape, Tensor]]:
    size = shard.size // shard.shape[0]
    for expert, pieces in groupby(shard.pieces, lambda piece: piece.expert or 0):
        low, high = max(start, expert * size), min(start + len(flat), (expert + 1) * size)
        if low < high:
            unstacked = tuple(piece._replace(expert=None) for piece in pieces)
            expert_shard = Shard(shard.name, shard.shape[1:], shard.axis, unstacked)
            yield from _cut(expert_shard, low - expert * size, flat[low - start : high - start])


def _rectangles(shape: Shape, start: int, flat: Tensor) -> Iterator[tuple[Shape, Tensor]]:
    """Splits a flat range of a tensor into boxes: the end of a row, whole rows, and the start of a row.

    A row is one index of the first axis. The parts of rows are split in the same way.
    """
    width, stop = math.prod(shape[1:]), start + len(flat)
    row_ends = (end for end in (start + -start % width, stop - stop % width) if start < end < stop)
    for first, last in pairwise(sorted({start, *row_ends, stop})):
        (row, within), part = divmod(first, width), flat[first - start : last - start]
        if last - first >= width:
            yield (row, *[0] * (len(shape) - 1)), part.view(-1, *shape[1:])
        else:
            yield from (((row, *offsets), box[None]) for offsets, box in _rectangles(shape[1:], within, part))
