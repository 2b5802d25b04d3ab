"""Columns and samples as Arrow tables. Each field carries its column's declaration, so readers need none."""

import json
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from megarl.columns import Alignment, Column, flatten_ragged, ragged_array
from megarl.samples import Sample, Scoring

IDS = ("group_id", "episode_id", "first_turn")
TOKENS = ("input_ids", "labels")
Cell = Callable[[Sample, Column], NDArray[Any]]
_DECLARATION = b"megarl.column"


def field_of(column: Column) -> pa.Field:
    """A cell holds one sample's values, flattened. For a ragged column, it is a list of lists."""
    declaration = json.dumps({"shape": column.shape, "on": column.on})
    items = pa.from_numpy_dtype(np.dtype(column.dtype))
    if column.ragged:
        items = pa.large_list(items)
    return pa.field(column.name, pa.large_list(items), metadata={_DECLARATION: declaration})


def schema_of(columns: Sequence[Column]) -> pa.Schema:
    ids = [pa.field(name, pa.int64()) for name in IDS]
    tokens = [pa.field(name, pa.large_list(pa.int32())) for name in TOKENS]
    return pa.schema([*ids, *tokens, *map(field_of, columns)])


def declared_columns(schema: pa.Schema) -> list[Column]:
    columns = []
    for field in schema:
        if text := (field.metadata or {}).get(_DECLARATION):
            declared = json.loads(text)
            ragged = pa.types.is_nested(field.type.value_type)
            items = field.type.value_type.value_type if ragged else field.type.value_type
            # Not `to_pandas_dtype`, which needs pandas.
            dtype = pa.nulls(0, items).to_numpy(zero_copy_only=False).dtype
            shape, on = tuple(declared["shape"]), Alignment(declared["on"])
            columns.append(Column(field.name, dtype.name, shape, on, ragged))
    return columns


def list_array(cells: Sequence[NDArray[Any]], dtype: str) -> pa.Array:
    offsets = np.cumsum([0, *(cell.size for cell in cells)])
    values = np.concatenate([np.empty(0, dtype), *(cell.ravel() for cell in cells)]).astype(dtype)
    return pa.LargeListArray.from_arrays(offsets, values)


def column_array(column: Column, cells: Sequence[NDArray[Any]]) -> pa.Array:
    """An array of the type of `field_of(column)`, with one cell for each sample."""
    if not column.ragged:
        return list_array(cells, column.dtype)
    items, offsets = flatten_ragged(np.concatenate([column.zeros(0), *cells]), column.dtype)
    lists = pa.LargeListArray.from_arrays(offsets, items)
    return pa.LargeListArray.from_arrays(np.cumsum([0, *map(len, cells)]), lists)


def read_cell(table: pa.RecordBatch, name: str, row: int, shape: tuple[int, ...] = ()) -> NDArray[Any]:
    """One cell as `[tokens, *shape]`. Except for booleans, it is a view of the table's memory."""
    values = table[name][row].values.to_numpy(zero_copy_only=False)
    return values.reshape(len(values) // math.prod(shape), *shape)


def read_column(table: pa.RecordBatch, column: Column, row: int) -> NDArray[Any]:
    if not column.ragged:
        return read_cell(table, column.name, row, column.shape)
    lists = table[column.name][row].values
    return ragged_array(lists.flatten().to_numpy(zero_copy_only=False), np.diff(lists.offsets.to_numpy()))


def to_table(samples: Sequence[Sample], columns: Sequence[Column], cell: Cell) -> pa.RecordBatch:
    """One row for each sample. `cell` gives the values to write for a sample's column."""
    arrays = [pa.array([getattr(sample, name) for sample in samples], pa.int64()) for name in IDS]
    arrays += [list_array([getattr(sample, name) for sample in samples], "int32") for name in TOKENS]
    arrays += [column_array(column, [cell(sample, column) for sample in samples]) for column in columns]
    return pa.record_batch(arrays, schema=schema_of(columns))


def from_row(table: pa.RecordBatch, row: int, columns: Sequence[Column], scoring: Scoring) -> Sample:
    return Sample(
        **{name: table[name][row].as_py() for name in IDS},
        input_ids=read_cell(table, "input_ids", row),
        labels=read_cell(table, "labels", row),
        columns={column: read_column(table, column, row) for column in columns},
        scoring=scoring,
    )
