"""Reads Parquet and Arrow files as the JSON rows that they were written from."""

import json
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from megarl.data.limits import BadRow

_BATCH_ROWS = 256
# Arrow pads each struct with nulls for the fields that other rows have. Inside these fields the nulls would
# reach the model's prompt, so they are dropped.
_PROMPT_FIELDS = {"tools", "functions", "tool_calls", "function_call", "function_calls"}
_PROMPT_FIELDS |= {"chat_template_kwargs", "input"}


def read_parquet(file: BinaryIO) -> Iterator[tuple[int, Any]]:
    reader = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False, arrow_extensions_enabled=True)
    return _rows(reader.iter_batches(_BATCH_ROWS, use_threads=False))


def read_arrow(file: BinaryIO) -> Iterator[tuple[int, Any]]:
    """Reads Arrow's file format, or the stream format that `datasets` writes."""
    is_stream = file.read(6) != b"ARROW1"
    file.seek(0)
    if is_stream:
        return _rows(pa.ipc.open_stream(file))
    reader = pa.ipc.open_file(file)
    return _rows(map(reader.get_batch, range(reader.num_record_batches)))


def _rows(batches: Iterable[pa.RecordBatch]) -> Iterator[tuple[int, Any]]:
    number = 0
    for batch in batches:
        to_convert = [field for field in batch.schema if _needs_converting(field)]
        for start in range(0, len(batch), _BATCH_ROWS):
            for row in batch.slice(start, _BATCH_ROWS).to_pylist():
                number += 1
                for field in to_convert:
                    try:
                        row[field.name] = _to_json(row[field.name], field, drops_nulls=False)
                    except ValueError as error:
                        raise BadRow(f"{field.name!r} is not valid JSON: {error}", number) from error
                yield number, row


def _is_json(kind: pa.DataType) -> bool:
    return getattr(kind, "extension_name", None) == "arrow.json"


def _needs_converting(field: pa.Field) -> bool:
    kind = field.type
    inner = map(kind.field, range(kind.num_fields))
    is_special = field.name in _PROMPT_FIELDS or _is_json(kind) or pa.types.is_map(kind)
    return is_special or any(map(_needs_converting, inner))


def _to_json(value: Any, field: pa.Field, drops_nulls: bool) -> Any:
    kind, drops_nulls = field.type, drops_nulls or field.name in _PROMPT_FIELDS
    if value is None:
        return None
    if _is_json(kind):
        return json.loads(value)
    if pa.types.is_map(kind):
        return {name: _to_json(item, kind.item_field, drops_nulls) for name, item in value}
    if pa.types.is_struct(kind):
        kept = [inner for inner in kind if not (drops_nulls and value[inner.name] is None)]
        return {inner.name: _to_json(value[inner.name], inner, drops_nulls) for inner in kept}
    if isinstance(value, list) and kind.num_fields:
        return [_to_json(item, kind.value_field, drops_nulls) for item in value]
    return value
