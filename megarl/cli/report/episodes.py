"""Reads back what the `csv` and `jsonl` trajectory loggers wrote."""

import csv
import io
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megarl.cli.report.runs import finite


@dataclass(frozen=True)
class LoggedEpisode:
    group: int
    id: int
    source: str
    reward: float | None
    dropped: str
    prompt: str
    response: str


@dataclass(frozen=True)
class LoggedStep:
    episodes: list[LoggedEpisode]
    note: str  # what is missing and why, if anything is


def read_step(path: Path, limit: int) -> LoggedStep:
    """The whole episodes in the first `limit` bytes. A fault costs the rest of this file, and no more."""
    try:
        with path.open("rb") as file:
            content, too_large = file.read(limit), bool(file.read(1))
    except OSError as error:
        return LoggedStep([], f"{path.name} could not be read: {error.strerror}.")
    end = content.rfind(b"\n") + 1
    text = content[:end].decode("utf-8-sig", errors="replace")
    episodes, whole = [], 0 < end == len(content)
    try:
        for row in _csv_rows(text) if path.suffix == ".csv" else _jsonl_rows(text):
            episodes.append(_episode(row))
    except (csv.Error, ValueError, KeyError, TypeError):
        whole = False
    if too_large:
        # Part of a group would show a misleading mean, unless it is all there is.
        episodes = [each for each in episodes if each.group != episodes[-1].group] or episodes
        note = (
            f"To bound the report's size, only the first {len(episodes):,} episodes of {path.name} are here."
        )
        return LoggedStep(episodes, note)
    note = f"{path.name} was still being written, or is damaged. These are the episodes before the break."
    return LoggedStep(episodes, "" if whole else note)


def _jsonl_rows(text: str) -> Iterator[Mapping[str, Any]]:
    return (json.loads(line) for line in text.split("\n") if line)


def _csv_rows(text: str) -> Iterator[Mapping[str, Any]]:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    rows = csv.reader(io.StringIO(text, newline=""), strict=True)
    header = next(rows, [])
    return (dict(zip(header, map(_without_guard, row), strict=True)) for row in rows)


def _without_guard(cell: str) -> str:
    """Takes off the apostrophe that the logger puts before text that a spreadsheet would run."""
    if not cell.startswith("'"):
        return cell
    rest = cell[1:]
    return rest if rest.lstrip().startswith(("=", "+", "-", "@")) or rest.startswith(("\t", "\r")) else cell


def _episode(row: Mapping[str, Any]) -> LoggedEpisode:
    return LoggedEpisode(
        group=int(row["group_id"]),
        id=int(row["episode_id"]),
        source=str(row["source"]),
        reward=None if row["reward"] in ("", None) else finite(float(row["reward"])),
        dropped=str(row["dropped"] or ""),
        prompt=str(row["prompt"]),
        response=str(row["response"]),
    )
