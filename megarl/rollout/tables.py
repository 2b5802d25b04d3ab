"""Samples as Arrow tables: the layout of the store's files and of saved rollouts."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from megarl.samples import Sample

IDS = ("group_id", "episode_id", "first_turn")
ARRAYS = {
    "input_ids": pa.int32(),
    "labels": pa.int32(),
    "rollout_logprobs": pa.float32(),
    "rewards": pa.float32(),
}
SCHEMA = pa.schema(
    [*((name, pa.int64()) for name in IDS), *((name, pa.large_list(item)) for name, item in ARRAYS.items())]
)


def to_table(samples: Sequence[Sample]) -> pa.RecordBatch:
    columns = [pa.array([getattr(sample, name) for sample in samples], pa.int64()) for name in IDS]
    offsets = np.cumsum([0, *(len(sample.input_ids) for sample in samples)])
    for name, item in ARRAYS.items():
        values = np.concatenate([getattr(sample, name) for sample in samples]) if samples else np.empty(0)
        columns.append(pa.LargeListArray.from_arrays(offsets, pa.array(values, item)))
    return pa.record_batch(columns, schema=SCHEMA)


def from_row(table: pa.RecordBatch, row: int) -> Sample:
    """The arrays are views of the table's memory."""
    ids = {name: table[name][row].as_py() for name in IDS}
    return Sample(**ids, **{name: table[name][row].values.to_numpy() for name in ARRAYS})
