"""One checked copy of the prompt files, which all ranks read rows from at random."""

import dataclasses
import hashlib
import json
import os
import re
import shutil
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from megarl.config import DataConfig
from megarl.data.files import locate, read_rows
from megarl.data.rows import MAX_ROW_BYTES, TOO_LARGE, BadRow, Example, RowReader
from megarl.errors import UserError

_OFFSET, _SPAN = struct.Struct("<q"), struct.Struct("<qq")


def build_dataset(files: Sequence[Path], config: DataConfig, folder: Path, needs_prompt: bool = True) -> Path:
    """Streams and checks every row, so that a bad one is found now and not days into a run.

    A copy made from the same files with the same settings is used again.
    """
    stamps = [(str(path.resolve()), path.stat().st_size, path.stat().st_ctime_ns) for path in files]
    readers = [path.read_text() for path in sorted(Path(__file__).parent.glob("*.py"))]
    fingerprint = hashlib.sha256(
        repr((stamps, dataclasses.asdict(config), needs_prompt, readers)).encode()
    ).hexdigest()
    marker = folder / "fingerprint"
    if marker.is_file() and marker.read_text() == fingerprint:
        return folder
    marker.unlink(missing_ok=True)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    columns: set[str] = set()
    with (folder / "rows").open("wb") as rows, (folder / "offsets").open("wb") as offsets:
        offsets.write(_OFFSET.pack(end := 0))
        for path in files:
            start = end
            for record in _records(path, RowReader(config, needs_prompt), columns):
                offsets.write(_OFFSET.pack(end := end + rows.write(record)))
            if end == start:
                raise UserError(f"{path} has no rows")
    (folder / "columns").write_text(json.dumps(sorted(columns)))
    (folder / "digest").write_text(_digest(files))
    marker.write_text(fingerprint)
    return folder


def _digest(files: Sequence[Path]) -> str:
    digest = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:16]


def _records(path: Path, reader: RowReader, columns: set[str]) -> Iterator[bytes]:
    encode = json.JSONEncoder(ensure_ascii=False, default=str, check_circular=False).encode
    source = re.sub(r"\.\w+(\.gz)?$", "", path.name, flags=re.IGNORECASE)
    for number, raw in read_rows(path, reader.is_prompt_column):
        try:
            example = reader.read(raw, source)
            columns.update(raw)
            record = encode(list(vars(example).values())).encode()
            if len(record) > MAX_ROW_BYTES and len(encode(raw).encode()) > MAX_ROW_BYTES:
                raise BadRow(TOO_LARGE)
        except (BadRow, UnicodeError) as bad:
            raise UserError(f"{locate(path, number)}: {bad}") from bad
        yield record


class Dataset:
    """Holds no row in memory."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._columns = json.loads((folder / "columns").read_text())
        self.digest = (folder / "digest").read_text()  # of the files' bytes
        self._size = os.path.getsize(folder / "offsets") // _OFFSET.size - 1

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, number: int) -> Example:
        if not 0 <= number < self._size:
            raise IndexError(number)
        start, end = _SPAN.unpack(self._read("offsets", number * _OFFSET.size, _SPAN.size))
        example = Example(*json.loads(self._read("rows", start, end - start)))
        absent = dict.fromkeys(name for name in self._columns if name not in example.row)
        return dataclasses.replace(example, as_written=absent | example.as_written)

    def largest(self, count: int) -> list[Example]:
        """By their bytes."""
        sizes = np.diff(np.fromfile(self._folder / "offsets", "<i8"))
        return [self[int(number)] for number in sizes.argsort()[-count:]]

    def _read(self, name: str, offset: int, size: int) -> bytes:
        with (self._folder / name).open("rb") as file:
            file.seek(offset)
            return file.read(size)
