"""Finds prompt files and reads their rows."""

import glob
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from megarl.errors import UserError
from megarl.samples import Row


def find_files(patterns: Sequence[str], key: str) -> list[Path]:
    files = []
    for pattern in map(os.path.expanduser, patterns):
        matches = [pattern] if os.path.isfile(pattern) else sorted(glob.glob(pattern, recursive=True))
        if not (found := [Path(match) for match in matches if os.path.isfile(match)]):
            raise UserError(f"{key}: no such file: {pattern}")
        files += found
    return files


def read_rows(path: Path) -> Iterator[tuple[str, Row]]:
    """Each row, with where it stands for error messages."""
    if path.suffix == ".parquet":
        try:
            rows = (row for batch in pq.ParquetFile(path).iter_batches(1024) for row in batch.to_pylist())
            yield from ((f"{path}, row {number}", row) for number, row in enumerate(rows, 1))
        except pa.ArrowException as error:
            raise UserError(f"{path}: {error}") from error
    elif path.suffix == ".jsonl":
        with path.open("rb") as file:
            for number, line in enumerate(file, 1):
                try:
                    if line.strip():
                        yield f"{path}, line {number}", dict(json.loads(line))
                except (ValueError, TypeError) as error:
                    raise UserError(f"{path}, line {number}: not a JSON object: {error}") from error
    else:
        raise UserError(f"{path}: expected a .jsonl or .parquet file")
