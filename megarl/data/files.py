"""Streams the rows of a data file, in any supported format."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, TextIO

import pyarrow as pa
import pyarrow.parquet as pq

from megarl.data.choosing import KnownColumns
from megarl.data.delimited import read_delimited
from megarl.data.limits import BadRow, too_large
from megarl.errors import UserError

Rows = Iterator[tuple[int, Any]]
COLUMNAR = (".parquet", ".arrow")
FORMATS = (*COLUMNAR, ".jsonl", ".ndjson", ".json", ".csv", ".tsv")
_JSON_GAP = re.compile(r"[\s,]*")
_BATCH_ROWS, _BATCH_ROWS_WITH_BYTES = 256, 8  # the second is for a file that may hold images
# Arrow pads each struct with nulls for the fields that other rows have. Inside these fields the nulls would
# reach the model's prompt, so they are dropped.
_PROMPT_FIELDS = {"tools", "functions", "tool_calls", "function_call", "function_calls"}
_PROMPT_FIELDS |= {"chat_template_kwargs", "input"}


def read_rows(path: Path, names: KnownColumns) -> Rows:
    """Yields (number, row). The number is the row's first line, or its position in Parquet and Arrow."""
    kind = format_of(path)
    if kind not in FORMATS:
        expected = "a .parquet, .arrow, .jsonl, .json, .csv or .tsv file, gzipped or not"
        raise UserError(f"{path}: expected {expected}")
    try:
        with path.open("rb") as raw:
            file: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
            if kind in COLUMNAR:
                yield from _arrow_rows(_record_batches(file, kind))
                return
            text = io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4]), newline="")
            if kind in (".csv", ".tsv"):
                lines = _lines(text, names.max_row_bytes)
                yield from read_delimited(lines, "\t" if kind == ".tsv" else ",", names, str(path))
            elif kind == ".json" or file.peek(1).startswith(b"["):
                yield from _read_json(text, names.max_row_bytes)
            else:
                yield from _read_json_lines(text, names.max_row_bytes)
    except UnicodeError as error:
        raise UserError(f"{path} is not UTF-8 text; save it as UTF-8 ({error})") from error
    except (OSError, EOFError, zlib.error, pa.ArrowException) as error:
        raise UserError(f"cannot read {path}: {error}") from error


def format_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _lines(text: TextIO, limit: int) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(limit + 1), ""), 1):
        if len(line) > limit:
            raise BadRow(too_large(limit), number)
        yield line


def _read_json_lines(text: TextIO, limit: int) -> Rows:
    for number, line in enumerate(_lines(text, limit), 1):
        if line := line.strip():
            try:
                yield number, json.loads(line)
            except (ValueError, RecursionError) as error:
                reason = str(error)
                if isinstance(error, json.JSONDecodeError):
                    reason = f"{error.msg} at column {error.colno}"
                problem = f"not valid JSON ({reason}); a .jsonl file has one object a line"
                raise BadRow(problem, number) from error


def _read_json(text: TextIO, limit: int) -> Rows:
    """Streams a JSON array of objects, or concatenated objects, without loading the whole file.

    ijson does not fit here: it reports no line numbers, and rejects the NaN that Python writes.
    """
    decoder = json.JSONDecoder()
    buffer, offset, line, in_array = "", 0, 1, False

    def read_more() -> bool:
        nonlocal buffer, offset
        more = text.read(max(1 << 16, len(buffer) - offset))
        buffer, offset = buffer[offset:] + more, 0
        return bool(more)

    while offset < len(buffer) or read_more():
        gap = _JSON_GAP.match(buffer, offset)
        if gap and gap[0]:
            end = gap.end()
        elif buffer[offset] == ("]" if in_array else "["):
            end, in_array = offset + 1, not in_array
        else:
            try:
                row, end = decoder.raw_decode(buffer, offset)
            except (ValueError, RecursionError) as error:
                error_offset = getattr(error, "pos", offset)
                is_truncated = len(buffer) - error_offset < 16 or "Unterminated string" in str(error)
                error_line = line + buffer.count("\n", offset, error_offset)
                if is_truncated and len(buffer) - offset > limit:
                    raise BadRow(too_large(limit), line) from error
                if is_truncated and read_more():
                    continue
                raise BadRow(f"not valid JSON ({getattr(error, 'msg', error)})", error_line) from error
            yield line, row
        line, offset = line + buffer.count("\n", offset, end), end
    if in_array:
        raise BadRow("the file ends before its closing ]", line)


def _record_batches(file: BinaryIO, kind: str) -> Iterable[pa.RecordBatch]:
    """Reads Parquet, Arrow's file format, or the stream format that `datasets` writes."""
    if kind == ".parquet":
        reader = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False, arrow_extensions_enabled=True)
        return reader.iter_batches(_batch_rows(reader.schema_arrow), use_threads=False)
    is_stream = file.read(6) != b"ARROW1"
    file.seek(0)
    if is_stream:
        return pa.ipc.open_stream(file)
    reader = pa.ipc.open_file(file)
    return map(reader.get_batch, range(reader.num_record_batches))


def _arrow_rows(batches: Iterable[pa.RecordBatch]) -> Rows:
    """Converts record batches to the JSON rows that they were written from."""
    number = 0
    for batch in batches:
        to_convert = [field for field in batch.schema if _needs_converting(field)]
        for start in range(0, len(batch), size := _batch_rows(batch.schema)):
            for row in batch.slice(start, size).to_pylist():
                number += 1
                for field in to_convert:
                    try:
                        row[field.name] = _to_json(row[field.name], field, drops_nulls=False)
                    except ValueError as error:
                        raise BadRow(f"{field.name!r} is not valid JSON: {error}", number) from error
                yield number, row


def _batch_rows(schema: pa.Schema) -> int:
    return _BATCH_ROWS_WITH_BYTES if any("binary" in str(field.type) for field in schema) else _BATCH_ROWS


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
