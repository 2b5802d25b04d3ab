"""Reads back the rows that the `csv` and `jsonl` trajectory loggers wrote."""

import csv
import io
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from megarl.errors import UserError
from megarl.samples import MessageDict


def read_rows(path: Path) -> Iterator[Mapping[str, Any]]:
    try:
        yield from parse_rows(path.read_bytes().decode("utf-8-sig"), path.suffix)
    except (csv.Error, ValueError) as error:
        raise UserError(f"{path} is still being written, or is damaged: {error}") from error


def parse_rows(text: str, suffix: str) -> Iterator[Mapping[str, Any]]:
    if suffix != ".csv":
        return (json.loads(line) for line in text.split("\n") if line)
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    rows = csv.reader(io.StringIO(text, newline=""), strict=True)
    header = next(rows, [])
    return (dict(zip(header, map(_unescape_formula, row), strict=True)) for row in rows)


def parsed(cell: Any) -> Any:
    """Decodes a cell that CSV stores as JSON text. JSONL cells are already decoded."""
    return json.loads(cell) if isinstance(cell, str) else cell


def logged_messages(row: Mapping[str, Any]) -> list[MessageDict]:
    if "messages" not in row:
        raise UserError("these trajectories are from a release that did not log messages")
    return list(parsed(row["messages"] or [])) or [
        {"role": "user", "content": row["prompt"]},
        {"role": "assistant", "content": row["response"], "turn": 1},
    ]


def is_formula(text: str) -> bool:
    """Whether a spreadsheet would run this text. The CSV logger escapes it with a leading apostrophe."""
    return text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r"))


def _unescape_formula(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and is_formula(cell[1:]) else cell
