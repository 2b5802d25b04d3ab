"""Checks the data files and caches their rows in one Arrow file, which every rank memory-maps."""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import Any, TextIO

import pyarrow as pa

from megarl.chat.dialects import Unreadable, read_messages
from megarl.chat.message import as_dicts, with_images
from megarl.chat.reasoning import THINK
from megarl.config.data import DataConfig
from megarl.data.choosing import KnownColumns, is_empty
from megarl.data.files import COLUMNAR, format_of, read_rows
from megarl.data.images import ImageLoader, RowImages
from megarl.data.limits import MAX_BYTES_WITH_IMAGES, MAX_ROW_BYTES, BadRow, too_large
from megarl.data.rows import Example, RowReader
from megarl.data.sources import DataFile
from megarl.errors import UserError
from megarl.images import Image

# Rows need not agree on their columns or types, so each is kept as JSON.
_SCHEMA = pa.schema([("example", pa.large_binary()), ("size", pa.int64())])
_BYTES_OF_A_TOKEN = 4  # roughly, by which an image counts towards the size of its row
_CHECKSUM, _ROWS, _SUMMARY = "seal", "rows.arrow", "summary.json"
_INLINE_IMAGES, _IMAGE_PATHS = "inline_images", "image_paths.jsonl"  # a folder, and all images' paths
CACHE_FILES = (_CHECKSUM, _ROWS, _SUMMARY, _INLINE_IMAGES, _IMAGE_PATHS)
_BATCH_BYTES = 4 << 20
_MAX_KINDS = 64
_UNFINISHED = re.compile(
    rf"""(^|[:,(\[{{=]|[\s{{\[:]["']|<\w+>|{THINK.close}|```[a-z]+"""
    r"""|\b(is|are|the|a|that|so|to|of|step by step\.?))$""",
    re.IGNORECASE,
)


@dataclass
class FileSummary:
    """The columns chosen for one data file, and the counts that the start-up checks need."""

    path: str
    prompt: str | None  # the column's name
    answer: str | None
    rivals: Sequence[str]  # other columns that may hold the answer
    rows: int = 0
    without_answer: int = 0
    image_column: str | None = None
    rivals_differ: bool = False  # whether one of those differs from the answer in any row
    answered: int = 0  # prompts that end in what looks like the assistant's whole answer
    first_answered: str = ""  # the row id of the first such prompt


@dataclass
class _Summary:
    digest: str  # of the files' bytes, and of their images'
    entry_ends: list[int] = field(default_factory=list)  # the number of rows up to each entry's end
    files: list[Any] = field(default_factory=list)
    columns: dict[str, None] = field(default_factory=dict)
    sources: dict[str, None] = field(default_factory=dict)
    kinds: dict[str, int] = field(default_factory=dict)  # the first row of each kind of conversation
    template_fields: dict[str, str] = field(default_factory=dict)  # message field -> first row id with it
    roles: dict[str, None] = field(default_factory=dict)  # apart from a leading system message's
    has_tools: bool = False
    rows: int = 0
    images: int = 0
    image_tokens: int = 0  # of all images
    largest_image: int = 0  # in tokens


def build_dataset(
    entries: Sequence[Sequence[DataFile]],
    config: DataConfig,
    folder: Path,
    needs_prompt: bool = True,
    markers: Sequence[str] = (),
    is_supervised: bool = False,
    images: ImageLoader | None = None,
    has_pairs: bool = False,
) -> Path:
    """Checks every row and writes the cache, so that a bad row fails now and not days into a run.

    An undamaged cache of the same files, settings and reader code is reused. `markers` are the chat
    template's marker strings: a prompt that contains one is a separate kind in `Dataset.kinds`.
    """
    stamps = [[(f, f.path.stat().st_size, f.path.stat().st_ctime_ns) for f in files] for files in entries]
    package = Path(__file__).parents[1]
    sources = [path for name in ("data", "chat", "vision") for path in package.glob(f"{name}/*.py")]
    readers, layout = [path.read_bytes() for path in sorted(sources)], images.layout if images else None
    folder = folder.absolute()
    vision = (folder, layout.expansion(Image("", 1920, 1080))) if layout else None
    inputs = repr(
        (stamps, asdict(config), needs_prompt, markers, is_supervised, has_pairs, readers, vision)
    ).encode()
    with suppress(OSError, ValueError):
        if (folder / _CHECKSUM).read_bytes() == _checksum(inputs, folder):
            return folder
    folder.mkdir(parents=True, exist_ok=True)
    shutil.rmtree(folder / _INLINE_IMAGES, ignore_errors=True)
    for name in CACHE_FILES:
        (folder / name).unlink(missing_ok=True)
    summary = _Summary(_digest([file.path for files in entries for file in files]))
    names = KnownColumns(
        config, needs_prompt, is_supervised, MAX_BYTES_WITH_IMAGES if layout else MAX_ROW_BYTES, has_pairs
    )
    with pa.ipc.new_file(str(folder / _ROWS), _SCHEMA) as writer, (folder / _IMAGE_PATHS).open("w") as paths:
        for files in entries:
            for file in files:
                row_images = RowImages(config, images, file.path.absolute().parent, folder / _INLINE_IMAGES)
                try:
                    for batch in _batches(_records(file, row_images, names, markers, summary, paths)):
                        writer.write_batch(pa.record_batch(list(zip(*batch, strict=True)), schema=_SCHEMA))
                except BadRow as error:
                    unit = "row" if format_of(file.path) in COLUMNAR else "line"
                    raise UserError(f"{file.path}, {unit} {error.number}: {error}") from error
            summary.entry_ends.append(summary.rows)
    (folder / _SUMMARY).write_text(json.dumps(asdict(summary)))
    (folder / _CHECKSUM).write_bytes(_checksum(inputs, folder))
    return folder


def _checksum(inputs: bytes, folder: Path) -> bytes:
    """It covers the images' sizes and times, so that a changed or missing image is checked again."""
    digest = hashlib.sha256(inputs)
    with (folder / _IMAGE_PATHS).open() as paths:
        for status in (os.stat(json.loads(line)) for line in paths):
            digest.update(f"{status.st_size} {status.st_ctime_ns}".encode())
    files = [folder / name for name in (_ROWS, _SUMMARY, _IMAGE_PATHS)]
    return (digest.hexdigest() + _digest(files)).encode()


def _digest(files: Sequence[Path]) -> str:
    digest = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:16]


def _records(
    file: DataFile,
    images: RowImages,
    names: KnownColumns,
    markers: Sequence[str],
    summary: _Summary,
    image_paths: TextIO,
) -> Iterator[tuple[bytes, int]]:
    """Yields each row as JSON, with its size, and updates `summary`. A first pass chooses the columns."""
    encode, path = json.JSONEncoder(ensure_ascii=False, default=str, check_circular=False).encode, file.path
    choice = names.choose(read_rows(path, names))
    reader = RowReader(images.config, names, choice, file.source, images)
    file_summary, file_name = FileSummary(str(path), **vars(choice)), path.name
    for number, raw in read_rows(path, names):
        try:
            example = reader.read(raw, f"{file_name}:{number}")
            fields = vars(example) | {"messages": as_dicts(example.messages)}
            own_images = [image for message in example.messages for image in message.images]
            sizes = [dict(name=each.name, width=each.width, height=each.height) for each in own_images]
            record = encode([*fields.values(), sizes]).encode()
            if len(record) > MAX_ROW_BYTES and len(encode(example.row).encode()) > MAX_ROW_BYTES:
                raise BadRow(too_large())
        except (BadRow, Unreadable, UnicodeError) as error:
            raise BadRow(str(error), number) from error
        summary.columns |= dict.fromkeys(raw)
        summary.has_tools |= bool(example.tools)
        for place, message in enumerate(example.messages):
            if place or message.role != "system":
                summary.roles[message.role] = None
            for name in message.template_fields:
                summary.template_fields.setdefault(name, example.id)
        if len(summary.kinds) < _MAX_KINDS:
            summary.kinds.setdefault(_conversation_kind(example, markers), summary.rows)
        summary.rows += 1
        file_summary.rows += 1
        answer = example.row.get("answer")
        file_summary.without_answer += is_empty(answer)
        file_summary.rivals_differ |= any(_differs(example.row.get(name), answer) for name in choice.rivals)
        if _ends_in_an_answer(example):
            file_summary.answered += 1
            file_summary.first_answered = file_summary.first_answered or example.id
        summary.sources[example.source] = None
        size = len(record)
        for image, tokens in images.take_read():
            size += _BYTES_OF_A_TOKEN * tokens
            summary.digest = hashlib.sha256((summary.digest + image.name).encode()).hexdigest()[:16]
            summary.images, summary.image_tokens = summary.images + 1, summary.image_tokens + tokens
            summary.largest_image = max(summary.largest_image, tokens)
            print(json.dumps(image.path), file=image_paths)
        yield record, size
    if file_summary.rows == 0:
        raise UserError(f"{path} has no rows")
    file_summary.image_column = images.column
    summary.files.append(file_summary)


def _differs(rival: Any, answer: Any) -> bool:
    return not is_empty(rival) and str(rival).strip() != str(answer).strip()


def _ends_in_an_answer(example: Example) -> bool:
    """Whether the prompt ends in a whole assistant answer, rather than a prefill such as `<think>`."""
    if not (example.messages and example.messages[-1].role == "assistant"):
        return False
    text, answer = example.messages[-1].text.strip(), example.row.get("answer")
    has_answer = not is_empty(answer) and re.search(rf"(?<!\w){re.escape(str(answer).strip())}(?!\w)", text)
    return bool(has_answer or not _UNFINISHED.search(text))


def _conversation_kind(example: Example, markers: Sequence[str]) -> str:
    """Returns a key that is equal for rows that the chat template should treat alike."""
    roles = [f"{message.role}+" if message.calls else message.role for message in example.messages]
    used = sorted({marker for marker in markers for message in example.messages if marker in message.text})
    calls = max((len(message.calls) for message in example.messages), default=0)
    fields = sorted({name for message in example.messages for name in message.as_dict()})
    variables = list(example.template_variables)
    fields += sorted({f"{message.role} image" for message in example.messages if message.images})
    return repr((min(calls, 3), fields, roles[:3], roles[-2:], bool(example.tools), variables, used))


def _batches(records: Iterator[tuple[bytes, int]]) -> Iterator[list[tuple[bytes, int]]]:
    batch, size = [], 0
    for record in records:
        batch.append(record)
        size += len(record[0])
        if size >= _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


class Dataset:
    """The checked rows of one split, memory-mapped from the cache that `build_dataset` wrote."""

    def __init__(self, folder: Path) -> None:
        self._rows, self._sizes = pa.ipc.open_file(pa.memory_map(str(folder / _ROWS))).read_all().columns
        self._summary = summary = _Summary(**json.loads((folder / _SUMMARY).read_bytes()))
        self.digest, self.sources = summary.digest, list(summary.sources)
        self.roles, self.columns = set(summary.roles), list(summary.columns)
        self.has_tools, self.template_fields = summary.has_tools, summary.template_fields
        self.images, self.image_tokens = summary.images, summary.image_tokens
        self.largest_image = summary.largest_image  # in tokens
        self.files = [FileSummary(**file) for file in summary.files]
        self.entries = [range(*ends) for ends in pairwise([0, *summary.entry_ends])]

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, number: int) -> Example:
        row, stored, *others, sizes = json.loads(self._rows[number].as_py())
        in_order = iter(sizes)
        messages = with_images(read_messages(stored), lambda path: Image(**next(in_order), path=path))
        example = Example(row, messages, *others)
        absent = dict.fromkeys(name for name in self._summary.columns if name not in example.row)
        return replace(example, as_written=absent | example.as_written)

    def kinds(self) -> list[Example]:
        """Returns one row of each kind of conversation, for testing the chat template."""
        return [self[number] for number in self._summary.kinds.values()]

    def largest(self, count: int) -> list[Example]:
        """Returns the `count` largest rows, by their bytes and their images' tokens."""
        return [self[int(number)] for number in self._sizes.to_numpy().argsort()[-count:]]
