"""Writes each step's trajectories to one CSV or JSONL file, from all ranks in parallel.

Each rank writes the groups that it ran, at their offsets in the file. Ranks exchange only ids and sizes.
"""

import csv
import fcntl
import io
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import accumulate, groupby
from operator import attrgetter
from pathlib import Path
from typing import Any

from megarl.checkpoints.ownership import UNFINISHED
from megarl.distributed.groups import HostGroup
from megarl.errors import failure_of
from megarl.images import image_parts
from megarl.samples import Trajectory
from megarl.tracking.reading import is_formula

FIELDS = (
    *("step", "group_id", "episode_id", "source", "dropped", "reward", "prompt", "response", "row_id"),
    *("answer", "extracted", "scores", "prompt_tokens", "response_tokens", "ending", "notes"),
    *("metrics", "messages"),
)

_fields_of = attrgetter(*FIELDS[1:])  # a trajectory has all but `step`
Cells = Sequence[Any]  # one for each of `FIELDS`


def _as_csv(rows: Iterable[Cells]) -> bytes:
    text = io.StringIO(newline="")
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows(map(_csv_cells, rows))
    return text.getvalue().encode(errors="backslashreplace")


def _csv_cells(row: Cells) -> Cells:
    """Leaves `messages` empty for a plain single-turn episode, as `prompt` and `response` hold all of it."""
    *cells, messages = row
    roles = None if isinstance(messages, str) else [message["role"] for message in messages]
    if roles == [] or (
        roles == ["user", "assistant"] and "tools" not in messages[0] and not image_parts(messages)
    ):
        messages = ""
    return [_csv_cell(cell) for cell in (*cells, messages)]


def _csv_cell(cell: Any) -> Any:
    if isinstance(cell, list | tuple | Mapping):
        return json.dumps(cell, ensure_ascii=False, default=str)
    return f"'{cell}" if isinstance(cell, str) and is_formula(cell) else cell


def _as_jsonl(rows: Iterable[Cells]) -> bytes:
    lines = (json.dumps(dict(zip(FIELDS, row, strict=True)), default=str) + "\n" for row in rows)
    return "".join(lines).encode()


_CSV_HEADER = "\ufeff".encode() + _as_csv([FIELDS])  # the BOM tells Excel that the file is UTF-8
FORMATS = {"csv": _as_csv, "jsonl": _as_jsonl}


def write_trajectories(path: Path, step: int, local: Sequence[Trajectory], ranks: HostGroup) -> str | None:
    """All ranks write their `local` episodes to one file, atomically. Returns the error, if any."""
    encode, header = FORMATS[path.suffix.removeprefix(".")], _CSV_HEADER if path.suffix == ".csv" else b""
    groups = {
        group_id: encode([step, *_fields_of(member)] for member in members)
        for group_id, members in groupby(local, attrgetter("group_id"))
    }
    unfinished, problem = path.with_name(UNFINISHED + path.name), None
    if ranks.rank == 0:
        problem = failure_of(lambda: _create(unfinished, header))
    sizes = ranks.merge({group_id: len(text) for group_id, text in groups.items()})  # also waits for rank 0
    offsets = dict(zip(sizes, accumulate(sizes.values(), initial=len(header)), strict=False))
    if groups and not problem:
        problem = failure_of(lambda: _write_at(unfinished, {offsets[key]: groups[key] for key in groups}))
    problem = ranks.first(problem)
    if ranks.rank == 0:
        finish = partial(unfinished.replace, path) if sizes and not problem else unfinished.unlink
        problem = failure_of(finish) or problem
    return problem


def _create(path: Path, header: bytes) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(header)


def _write_at(path: Path, pieces: Mapping[int, bytes]) -> None:
    # O_CREAT, because an NFS client may have cached that the file does not exist.
    with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
        for offset, piece in pieces.items():
            with suppress(OSError):  # without a lock on its range, an NFS client may write back whole pages
                fcntl.lockf(file, fcntl.LOCK_EX, len(piece), offset)
            file.seek(offset)
            file.write(piece)
