"""The rows of Parquet and Arrow files, as the JSON that they were made from."""

import json
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from megarl.data.limits import BadRow

_AT_ONCE = 256  # rows
# A struct has the fields of all the others in its column, as nulls. Within these, the model would see them.
_SHOWN_TO_THE_MODEL = (
    "tools",
    "functions",
    "tool_calls",
    "function_call",
    "function_calls",
    "chat_template_kwargs",
    "input",
)


def read_parquet(file: BinaryIO) -> Iterator[tuple[int, Any]]:
    opened = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False, arrow_extensions_enabled=True)
    return _rows(opened.iter_batches(_AT_ONCE, use_threads=False))


def read_arrow(file: BinaryIO) -> Iterator[tuple[int, Any]]:
    """Arrow's file format, or the stream format that `datasets` writes."""
    is_stream = file.read(6) != b"ARROW1"
    file.seek(0)
    if is_stream:
        return _rows(pa.ipc.open_stream(file))
    opened = pa.ipc.open_file(file)
    return _rows(map(opened.get_batch, range(opened.num_record_batches)))


def _rows(batches: Iterable[pa.RecordBatch]) -> Iterator[tuple[int, Any]]:
    number = 0
    for batch in batches:
        special = [field for field in batch.schema if _needs_converting(field)]
        for start in range(0, len(batch), _AT_ONCE):
            for row in batch.slice(start, _AT_ONCE).to_pylist():
                number += 1
                for field in special:
                    try:
                        row[field.name] = _converted(row[field.name], field, drops_nulls=False)
                    except ValueError as error:
                        raise BadRow(f"{field.name!r} is not valid JSON: {error}", number) from error
                yield number, row


def _is_json(kind: pa.DataType) -> bool:
    return getattr(kind, "extension_name", None) == "arrow.json"


def _needs_converting(field: pa.Field) -> bool:
    kind = field.type
    inner = map(kind.field, range(kind.num_fields))
    is_special = field.name in _SHOWN_TO_THE_MODEL or _is_json(kind) or pa.types.is_map(kind)
    return is_special or any(map(_needs_converting, inner))


def _converted(value: Any, field: pa.Field, drops_nulls: bool) -> Any:
    kind, drops_nulls = field.type, drops_nulls or field.name in _SHOWN_TO_THE_MODEL
    if value is None:
        return None
    if _is_json(kind):
        return json.loads(value)
    if pa.types.is_map(kind):
        return {name: _converted(item, kind.item_field, drops_nulls) for name, item in value}
    if pa.types.is_struct(kind):
        kept = [inner for inner in kind if not (drops_nulls and value[inner.name] is None)]
        return {inner.name: _converted(value[inner.name], inner, drops_nulls) for inner in kept}
    if isinstance(value, list) and kind.num_fields:
        return [_converted(item, kind.value_field, drops_nulls) for item in value]
    return value
