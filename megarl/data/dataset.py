"""One checked copy of the prompt files, which all ranks read rows from at random."""

import dataclasses
import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from megarl.chat.dialects import Unreadable, read_messages
from megarl.chat.message import as_dicts
from megarl.chat.reasoning import CLOSE
from megarl.config.data import DataConfig
from megarl.data.choosing import KnownNames, is_empty
from megarl.data.files import locate, read_rows
from megarl.data.limits import MAX_ROW_BYTES, TOO_LARGE, BadRow
from megarl.data.rows import Example, RowReader
from megarl.data.sources import DataFile
from megarl.errors import UserError

# Rows need not agree on their columns or types, so each is kept as JSON.
_SCHEMA = pa.schema([("example", pa.large_binary())])
_SEAL, _ROWS, _SUMMARY = CACHE_FILES = "seal", "rows.arrow", "summary.json"
_BATCH_BYTES = 4 << 20
_MOST_KINDS = 64
_UNFINISHED = re.compile(
    rf"""(^|[:,(\[{{=]|[\s{{\[:]["']|<\w+>|{CLOSE}|```[a-z]+"""
    r"""|\b(is|are|the|a|that|so|to|of|step by step\.?))$""",
    re.IGNORECASE,
)


@dataclass
class FileSummary:
    path: str
    prompt: str | None  # the column
    answer: str | None
    rivals: Sequence[str]  # other columns that may hold the answer
    rows: int = 0
    without_answer: int = 0
    rivals_differ: bool = False  # from the answer, in some row
    answered: int = 0  # prompts that end in what looks like the assistant's whole answer
    first_answered: str = ""  # its id


@dataclass
class _Summary:
    digest: str  # of the files' bytes
    entry_rows: list[int] = field(default_factory=list)
    files: list[Any] = field(default_factory=list)
    columns: dict[str, None] = field(default_factory=dict)
    sources: dict[str, None] = field(default_factory=dict)
    kinds: dict[str, int] = field(default_factory=dict)  # the first row of each kind of conversation
    template_fields: dict[str, str] = field(default_factory=dict)  # the id of the first row with each
    has_tools: bool = False
    rows: int = 0


def build_dataset(
    entries: Sequence[Sequence[DataFile]],
    config: DataConfig,
    folder: Path,
    needs_prompt: bool = True,
    markers: Sequence[str] = (),
    is_supervised: bool = False,
) -> Path:
    """Streams and checks every row, so that a bad one is found now and not days into a run.

    An undamaged copy made from the same files with the same settings is used again. `markers` are the chat
    template's, and a prompt that holds one is among the dataset's `kinds`.
    """
    stamps = [
        [(file, file.path.stat().st_size, file.path.stat().st_ctime_ns) for file in each] for each in entries
    ]
    package = Path(__file__).parents[1]
    readers = [path.read_bytes() for path in sorted([*package.glob("data/*.py"), *package.glob("chat/*.py")])]
    inputs = repr(
        (stamps, dataclasses.asdict(config), needs_prompt, markers, is_supervised, readers)
    ).encode()
    with suppress(OSError):
        if (folder / _SEAL).read_bytes() == _seal(inputs, folder):
            return folder
    folder.mkdir(parents=True, exist_ok=True)
    for name in CACHE_FILES:
        (folder / name).unlink(missing_ok=True)
    summary = _Summary(_digest([file.path for files in entries for file in files]))
    names = KnownNames(config, needs_prompt, is_supervised)
    with pa.ipc.new_file(str(folder / _ROWS), _SCHEMA) as writer:
        for files in entries:
            before = summary.rows
            for file in files:
                for batch in _batches(_records(file, config, names, markers, summary)):
                    writer.write_batch(pa.record_batch([batch], schema=_SCHEMA))
            summary.entry_rows.append(summary.rows - before)
    (folder / _SUMMARY).write_text(json.dumps(dataclasses.asdict(summary)))
    (folder / _SEAL).write_bytes(_seal(inputs, folder))
    return folder


def _seal(inputs: bytes, folder: Path) -> bytes:
    return (hashlib.sha256(inputs).hexdigest() + _digest([folder / _ROWS, folder / _SUMMARY])).encode()


def _digest(files: Sequence[Path]) -> str:
    digest = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:16]


def _records(
    file: DataFile, config: DataConfig, names: KnownNames, markers: Sequence[str], summary: _Summary
) -> Iterator[bytes]:
    """It reads the file twice: for its columns, and for its rows."""
    encode, path = json.JSONEncoder(ensure_ascii=False, default=str, check_circular=False).encode, file.path
    try:
        choice = names.choose(read_rows(path, names))
    except BadRow as bad:
        raise UserError(f"{locate(path, bad.number)}: {bad}") from bad
    reader, own = RowReader(config, names, choice, file.source), FileSummary(str(path), **vars(choice))
    file_name = path.name
    for number, raw in read_rows(path, names):
        try:
            example = reader.read(raw, f"{file_name}:{number}")
            record = encode(
                list((vars(example) | {"messages": as_dicts(example.messages)}).values())
            ).encode()
            if len(record) > MAX_ROW_BYTES and len(encode(raw).encode()) > MAX_ROW_BYTES:
                raise BadRow(TOO_LARGE)
        except (BadRow, Unreadable, UnicodeError) as bad:
            raise UserError(f"{locate(path, number)}: {bad}") from bad
        summary.columns |= dict.fromkeys(raw)
        summary.has_tools |= bool(example.tools)
        for message in example.messages:
            for name in message.template_fields:
                summary.template_fields.setdefault(name, example.id)
        if len(summary.kinds) < _MOST_KINDS:
            summary.kinds.setdefault(_kind(example, markers), summary.rows)
        summary.rows += 1
        own.rows += 1
        own.without_answer += is_empty(example.row.get("answer"))
        own.rivals_differ |= any(
            _differs(example.row.get(name), example.row.get("answer")) for name in choice.rivals
        )
        if _ends_in_an_answer(example):
            own.answered, own.first_answered = own.answered + 1, own.first_answered or example.id
        summary.sources[example.source] = None
        yield record
    if own.rows == 0:
        raise UserError(f"{path} has no rows")
    summary.files.append(own)


def _differs(rival: Any, answer: Any) -> bool:
    return not is_empty(rival) and str(rival).strip() != str(answer).strip()


def _ends_in_an_answer(example: Example) -> bool:
    """As opposed to words that plainly await their continuation, such as `<think>` or `The answer is`."""
    if not (example.messages and example.messages[-1].role == "assistant"):
        return False
    said, answer = example.messages[-1].text.strip(), example.row.get("answer")
    has_answer = not is_empty(answer) and re.search(rf"(?<!\w){re.escape(str(answer).strip())}(?!\w)", said)
    return bool(has_answer or not _UNFINISHED.search(said))


def _kind(example: Example, markers: Sequence[str]) -> str:
    """Equal for rows that the chat template should treat alike."""
    roles = [message.role + "+" * bool(message.calls) for message in example.messages]
    held = [marker for marker in markers for message in example.messages if marker in message.text]
    calls = max((len(message.calls) for message in example.messages), default=0)
    fields = sorted({name for message in example.messages for name in message.as_dict()})
    return repr(
        (
            min(calls, 3),
            fields,
            roles[:3],
            roles[-2:],
            bool(example.tools),
            list(example.template_variables),
            sorted(set(held)),
        )
    )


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
    """The checked rows of one split. It maps their file, and holds none of them in memory."""

    def __init__(self, folder: Path) -> None:
        self._rows = pa.ipc.open_file(pa.memory_map(str(folder / _ROWS))).read_all()["example"]
        self._summary = summary = _Summary(**json.loads((folder / _SUMMARY).read_bytes()))
        self.digest, self.sources = summary.digest, list(summary.sources)
        self.has_tools, self.template_fields = summary.has_tools, summary.template_fields
        self.files = [FileSummary(**each) for each in summary.files]
        self.entries = [range(*ends) for ends in pairwise(accumulate(summary.entry_rows, initial=0))]

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, number: int) -> Example:
        row, messages, *others = json.loads(self._rows[number].as_py())
        example = Example(row, read_messages(messages), *others)
        absent = dict.fromkeys(name for name in self._summary.columns if name not in example.row)
        return dataclasses.replace(example, as_written=absent | example.as_written)

    def kinds(self) -> list[Example]:
        """One row of each kind of conversation, to try the chat template on."""
        return [self[number] for number in self._summary.kinds.values()]

    def largest(self, count: int) -> list[Example]:
        """By their bytes."""
        sizes = pc.binary_length(self._rows).to_numpy()
        return [self[int(number)] for number in sizes.argsort()[-count:]]
