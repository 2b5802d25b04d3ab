"""Trajectories as one CSV or JSONL file a step, which all ranks write at once.

Each rank writes the groups that it ran, at their places in the file. Only ids and sizes travel.
"""

import csv
import fcntl
import io
import json
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate, groupby
from pathlib import Path
from typing import Any

from megarl.distributed.groups import HostGroup
from megarl.samples import Trajectory

FIELDS: tuple[str, ...] = (
    "step",
    "group_id",
    "episode_id",
    "source",
    "dropped",
    "reward",
    "prompt",
    "response",
)
FIELDS += (
    "row_id",
    "answer",
    "extracted",
    "scores",
    "prompt_tokens",
    "response_tokens",
    "ending",
    "notes",
    "messages",
)

Cells = Sequence[Any]  # one for each of `FIELDS`


def cells_of(trajectory: Trajectory, step: int) -> Cells:
    return [step, *(getattr(trajectory, name) for name in FIELDS[1:])]


def _as_csv(rows: Iterable[Cells]) -> bytes:
    text = io.StringIO(newline="")
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows(map(_inert, _flat(row)) for row in rows)
    return text.getvalue().encode(errors="backslashreplace")


def _flat(row: Cells) -> Cells:
    """Lists and mappings as JSON. One prompt and one reply need no `messages` beside them."""
    *cells, messages = row
    roles = None if isinstance(messages, str) else [message["role"] for message in messages]
    if roles == [] or (roles == ["user", "assistant"] and "tools" not in messages[0]):
        messages = ""
    return [
        json.dumps(cell, ensure_ascii=False, default=str)
        if isinstance(cell, list | tuple | Mapping)
        else cell
        for cell in (*cells, messages)
    ]


def _inert(cell: Any) -> Any:
    """An apostrophe keeps a spreadsheet from running model text as a formula."""
    if not isinstance(cell, str):
        return cell
    is_formula = cell.lstrip().startswith(("=", "+", "-", "@")) or cell.startswith(("\t", "\r"))
    return f"'{cell}" if is_formula else cell


def _as_jsonl(rows: Iterable[Cells]) -> bytes:
    return "".join(
        json.dumps(dict(zip(FIELDS, row, strict=True)), default=str) + "\n" for row in rows
    ).encode()


@dataclass(frozen=True)
class FileFormat:
    header: bytes
    encode: Callable[[Iterable[Cells]], bytes]


FORMATS = {
    "csv": FileFormat(
        "\ufeff".encode() + _as_csv([FIELDS]), _as_csv
    ),  # the mark tells Excel that it is UTF-8
    "jsonl": FileFormat(b"", _as_jsonl),
}


def write_trajectories(path: Path, step: int, own: Sequence[Trajectory], ranks: HostGroup) -> str | None:
    """All ranks call this together. The file appears whole, or all learn why it does not."""
    form = FORMATS[path.suffix.removeprefix(".")]
    groups = {
        group_id: form.encode(cells_of(each, step) for each in members)
        for group_id, members in groupby(own, lambda each: each.group_id)
    }
    unfinished, problem = path.with_name(f".unfinished-{path.name}"), None
    if ranks.rank == 0:
        problem = _os_error(lambda: _create(unfinished, form.header))
    sizes = ranks.merge({group_id: len(text) for group_id, text in groups.items()})  # and the file now exists
    offsets = dict(zip(sizes, accumulate(sizes.values(), initial=len(form.header)), strict=False))
    if groups and not problem:
        problem = _os_error(lambda: _write_at(unfinished, {offsets[each]: groups[each] for each in groups}))
    problem = ranks.first(problem)
    if ranks.rank == 0:
        is_whole = bool(sizes) and not problem
        problem = _os_error(lambda: unfinished.replace(path) if is_whole else unfinished.unlink()) or problem
    return problem


def _create(path: Path, header: bytes) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(header)


def _write_at(path: Path, pieces: Mapping[int, bytes]) -> None:
    # Creating it if need be, since NFS may remember for a while that there was no such file.
    with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
        for offset, piece in pieces.items():
            with suppress(OSError):  # without a lock on its range, an NFS client may write back whole pages
                fcntl.lockf(file, fcntl.LOCK_EX, len(piece), offset)
            file.seek(offset)
            file.write(piece)


def _os_error(action: Callable[[], object]) -> str | None:
    try:
        action()
    except OSError as error:
        return f"{type(error).__name__}: {error}"
    return None
