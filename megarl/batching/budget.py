"""Splits a batch's micro-batches to fit a token budget that was lowered after they were packed.

The plan gives a DP rank the same samples, in the same order, under any budget. So the pieces keep their slots
in the batch's per-token tensors, and advantages and other columns made for the batch stay valid.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from megarl.batching.batch import Batch, MicroBatch, PackedSample
from megarl.batching.prefix_trees import Partition, build_prefix_trees, to_device
from megarl.columns import Alignment, Column


def within_budget(batch: Batch, micro_batches: Sequence[MicroBatch]) -> Sequence[MicroBatch]:
    """Splits the micro-batches that exceed `batch.budget`. A sample over it gets a micro-batch of its own.

    DP ranks may end up with different numbers of micro-batches, so this needs a pure DP layout.
    """
    tokens = batch.budget.tokens
    if tokens >= batch.packed_for:
        return micro_batches
    return [piece for micro in micro_batches for piece in _split(micro, tokens)]


def _split(micro: MicroBatch, tokens: int) -> Iterator[MicroBatch]:
    """Repacks the samples from the prefix trees, since the sample store may have released them."""
    old = micro.trees
    if old.size <= tokens or len(micro.samples) == 1:
        yield micro
        return
    device, input_ids = old.input_ids.device, old.input_ids.cpu().numpy().copy()
    for span in old.images.spans if old.images else ():
        input_ids[span.tokens] = span.image.id
    on_host = {name: values.cpu().numpy() for name, values in old.columns.items()}
    columns = {
        Column(name, values.dtype.name, values.shape[1:], Alignment.INPUT): values
        for name, values in on_host.items()
    }
    done = 0  # trained tokens in the pieces so far
    for start, stop in pairwise(_cuts(micro, tokens)):
        samples = micro.samples[start:stop]
        trees, places = build_prefix_trees(
            [input_ids[sample.places] for sample in samples],
            old.branched,
            Partition(),
            device,
            {column: [values[sample.places] for sample in samples] for column, values in columns.items()},
            images=old.images.images if old.images else None,
        )
        repacked = tuple(PackedSample(at, sample.trained) for at, sample in zip(places, samples, strict=True))
        rows = np.concatenate([sample.places[sample.trained] for sample in repacked])
        part = slice(done, done + len(rows))
        done = part.stop
        yield MicroBatch(
            trees,
            rows=to_device(rows, device),
            labels=micro.labels[part],
            slots=micro.slots[part],
            span=slice(micro.span.start + part.start, micro.span.start + part.stop),
            ragged={name: values[part] for name, values in micro.ragged.items()},
            samples=repacked,
        )


def _cuts(micro: MicroBatch, tokens: int) -> list[int]:
    """Each piece's first sample, and then the sample count. A shared prefix counts once in a piece."""
    cuts, taken = [0], np.zeros(len(micro.trees.input_ids), bool)
    for number, sample in enumerate(micro.samples):
        taken[sample.places] = True
        if number > cuts[-1] and taken.sum() > tokens:
            cuts.append(number)
            taken[:] = False
            taken[sample.places] = True
    return [*cuts, len(micro.samples)]
