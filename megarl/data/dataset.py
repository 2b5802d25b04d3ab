"""One checked copy of the prompt files, which all ranks read rows from at random."""

import dataclasses
import hashlib
import json
import re
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from megarl.data.config import DataConfig
from megarl.data.files import locate, read_rows
from megarl.data.rows import MAX_ROW_BYTES, TOO_LARGE, BadRow, Example, RowReader
from megarl.errors import UserError

# Rows need not agree on their columns or types, so each is kept as JSON.
_SCHEMA = pa.schema([("example", pa.large_binary())])
_BATCH_BYTES = 4 << 20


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
    with pa.ipc.new_file(str(folder / "rows.arrow"), _SCHEMA) as writer:
        for path in files:
            count = 0
            for batch in _batches(_records(path, RowReader(config, needs_prompt), columns)):
                writer.write_batch(pa.record_batch([batch], schema=_SCHEMA))
                count += len(batch)
            if count == 0:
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


def _batches(records: Iterator[bytes]) -> Iterator[list[bytes]]:
    batch, size = [], 0
    for record in records:
        batch.append(record)
        size += len(record)
        if size >= _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


class Dataset:
    """It maps the rows, and holds none in memory."""

    def __init__(self, folder: Path) -> None:
        self._rows = pa.ipc.open_file(pa.memory_map(str(folder / "rows.arrow"))).read_all()["example"]
        self._columns = json.loads((folder / "columns").read_text())
        self.digest = (folder / "digest").read_text()  # of the files' bytes

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, number: int) -> Example:
        example = Example(*json.loads(self._rows[number].as_py()))
        absent = dict.fromkeys(name for name in self._columns if name not in example.row)
        return dataclasses.replace(example, as_written=absent | example.as_written)

    def largest(self, count: int) -> list[Example]:
        """By their bytes."""
        sizes = pc.binary_length(self._rows).to_numpy()
        return [self[int(number)] for number in sizes.argsort()[-count:]]
