"""Records which files in a folder are megarl's. No other file is ever deleted or overwritten.

- A file is entered in the record before it is written.
- A file that blocks a write, or is out of date, moves to `previous/N/`.
- Related moves are journaled first, so that the next start completes them after a kill.
"""

import json
import logging
import os
import secrets
import shutil
import zlib
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path

logger = logging.getLogger(__name__)

RECORD, _JOURNAL, UNFINISHED = ".files.jsonl", ".moves.json", ".unfinished-"
_CHECKSUMMED_BYTES = 1 << 20


@dataclass(frozen=True)
class OwnedFile:
    """One entry of the record: a file that megarl wrote."""

    name: str  # relative to the folder
    step: int | None = None  # the step that it belongs to
    stamp: str | None = None  # size with checksum or mtime, to detect a user's edits
    is_lasting: bool = False  # it stays when a run starts over


@dataclass
class _Journal:
    moves: list[tuple[str, str]] = field(default_factory=list)
    removals: list[str] = field(default_factory=list)  # after the moves
    record: list[OwnedFile] = field(default_factory=list)  # the record after the moves and removals


class OwnedFolder:
    """A folder with a record of megarl's files. Only one process at a time may change it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.files: dict[str, OwnedFile] = {}

    def open(self) -> bool:
        """Reads the record and recovers from a kill. Returns whether there is a record."""
        with suppress(FileNotFoundError):
            stored = json.loads((self.path / _JOURNAL).read_bytes())
            self._apply(_Journal(**stored | {"record": [OwnedFile(**file) for file in stored["record"]]}))
        for leftover in (*self.path.glob(f"{UNFINISHED}*"), *self.path.glob(f"*/{UNFINISHED}*")):
            if leftover.parent == self.path or not (leftover.parent / RECORD).exists():  # else another run's
                shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink()
        if not (self.path / RECORD).exists():
            return False
        *lines, partial_line = (self.path / RECORD).read_text().split("\n")
        self.files = {file.name: file for file in (OwnedFile(**json.loads(line)) for line in lines)}
        if partial_line:
            self._write_record(self.files.values())
        return True

    def is_foreign(self, name: str) -> bool:
        """Whether a file exists at `name` that megarl did not write, or that has been edited since."""
        file = self.files.get(name)
        if not os.path.lexists(self.path / name):
            return False
        return file is None or (file.stamp is not None and file.stamp != _stamp(self.path / name))

    def claim(self, name: str, step: int | None = None, is_lasting: bool = False) -> Path:
        """Records a file that is about to be written or appended to, and returns its path."""
        self.make_folder(str(Path(name).parent))
        if self.is_foreign(name):
            self._move_out_of_the_way(name)
        self.adopt([OwnedFile(name, step, is_lasting=is_lasting)])
        return self.path / name

    def make_folder(self, name: str) -> None:
        for folder in (*Path(name).parents, Path(name)):
            if (self.path / folder).is_file():
                self._move_out_of_the_way(str(folder))
        (self.path / name).mkdir(parents=True, exist_ok=True)

    def write_text(self, name: str, text: str, is_lasting: bool = False) -> None:
        replace_text(path := self.claim(name, is_lasting=is_lasting), text)
        if not is_lasting:  # lasting files need no stamp: only megarl rewrites them, and often
            self.adopt([OwnedFile(name, stamp=_stamp(path))])

    def adopt(self, files: Iterable[OwnedFile]) -> None:
        if new := [file for file in files if self.files.get(file.name) != file]:
            with (self.path / RECORD).open("a") as record:
                record.write("".join(json.dumps(vars(file)) + "\n" for file in new))
            self.files |= {file.name: file for file in new}

    def protect(self, names: Iterable[str]) -> None:
        """Clears these files' stamps, so that `publish` moves them to `previous/` and never deletes them."""
        self.adopt([replace(self.files[name], stamp=None) for name in names])

    @contextmanager
    def recording(self, name: str) -> Iterator[None]:
        """Records the files that a library or a plug-in creates in the folder `name`, during the block."""
        before = set((self.path / name).rglob("*"))
        try:
            yield
        finally:
            created = [path for path in set((self.path / name).rglob("*")) - before if not path.is_dir()]
            self.adopt(OwnedFile(str(path.relative_to(self.path))) for path in sorted(created))

    def remove(self, names: Collection[str]) -> None:
        removable = [name for name in names if name in self.files and not self.is_foreign(name)]
        if removable:
            self._commit(_Journal(removals=removable, record=self._files_except(removable)))

    def set_aside(self, names: Collection[str]) -> Path:
        """Moves files to a new `previous/N/`, and returns that folder."""
        archive = self._new_archive()
        moves = [(name, f"{archive}/{name}") for name in names]
        self._commit(_Journal(moves, record=self._files_except(names)))
        return self.path / archive

    def new_staging_folder(self) -> Path:
        """Creates a folder with a fresh name, as other nodes may have cached the last one."""
        (staging := self.path / f"{UNFINISHED}{secrets.token_hex(8)}").mkdir()
        return staging

    def publish(self, staging: Path, step: int, keeps_old: bool, stays_out: Collection[str]) -> Path | None:
        """Replaces each folder by its namesake in `staging`. Returns the archive of the old ones, if any.

        All old folders move out before any new one moves in, so old and new are never seen together. The
        user's files in them are moved back, unless they match `stays_out`. Without `keeps_old`, megarl's
        unchanged files in the old folders are deleted.
        """
        names, archive = sorted(os.listdir(staging), reverse=True), self._new_archive()
        new = [path.relative_to(staging) for path in staging.rglob("*") if path.is_file()]
        old = [name for name in self.files if Path(name).parts[0] in names]
        existing = [name for name in names if os.path.lexists(self.path / name)]
        journal = _Journal([(name, f"{archive}/{name}") for name in existing])
        journal.moves += [(f"{staging.name}/{name}", name) for name in names]
        unlinked = [name for name in existing if not (self.path / name).is_symlink()]
        folders = [name for name in unlinked if (self.path / name).is_dir()]
        ours = {Path(*name.parts[:2]) for name in (*map(Path, old), *new)}
        for entry in (Path(name, child) for name in folders for child in os.listdir(self.path / name)):
            if entry not in ours and not any(map(entry.match, stays_out)):
                journal.moves.append((f"{archive}/{entry}", str(entry)))
        if not keeps_old:
            unchanged = [name for name in old if self.files[name].stamp and not self.is_foreign(name)]
            journal.removals = [f"{archive}/{name}" for name in unchanged]
        published = [OwnedFile(str(file), step, _stamp(staging / file)) for file in new]
        journal.record = [*self._files_except(old), *published]
        for path in (*(staging / file for file in new), *(staging / name for name in names)):
            sync(path)
        self._commit(journal)
        return self.path / archive if (self.path / archive).exists() else None

    def _move_out_of_the_way(self, name: str) -> None:
        logger.info(f"{self.path / name} was in the way, and has moved to {self.set_aside([name])}.")
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)

    def _files_except(self, names: Collection[str]) -> list[OwnedFile]:
        gone = set(names)
        return [file for name, file in self.files.items() if name not in gone]

    def _new_archive(self) -> str:
        parent = next(name for name in ("previous", "previous-runs") if not (self.path / name).is_file())
        return next(name for n in count(1) if not os.path.lexists(self.path / (name := f"{parent}/{n}")))

    def _commit(self, journal: _Journal) -> None:
        replace_text(self.path / _JOURNAL, json.dumps(journal, default=vars))
        self._apply(journal)

    def _apply(self, journal: _Journal) -> None:
        """Applies a journal, idempotently. Empty folders are removed last, as they mark finished moves."""
        moves = [(self.path / source, self.path / target) for source, target in journal.moves]
        removals = [self.path / name for name in journal.removals]
        for source, target in moves:
            if os.path.lexists(source) and not os.path.lexists(target):
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.move(source, target)
        for path in removals:
            path.unlink(missing_ok=True)
        self._write_record(journal.record)
        (self.path / _JOURNAL).unlink()
        for folder in {path.parent for path in (*removals, *(source for source, _ in moves))}:
            self._remove_if_empty(folder)

    def _remove_if_empty(self, folder: Path) -> None:
        with suppress(OSError):
            while folder != self.path:
                folder.rmdir()
                folder = folder.parent

    def _write_record(self, files: Iterable[OwnedFile]) -> None:
        self.files = {file.name: file for file in files}
        lines = "".join(json.dumps(vars(file)) + "\n" for file in self.files.values())
        replace_text(self.path / RECORD, lines)


def replace_text(path: Path, text: str) -> None:
    unfinished = path.with_name(f"{UNFINISHED}{secrets.token_hex(8)}")
    try:
        unfinished.write_text(text, encoding="utf-8")
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _stamp(path: Path) -> str:
    """Size and CRC. A large file has its mtime instead, so a copy of it looks edited and is not deleted."""
    if not path.is_file():
        return ""
    status = path.stat()
    is_small = status.st_size <= _CHECKSUMMED_BYTES
    return f"{status.st_size}:{zlib.crc32(path.read_bytes()) if is_small else status.st_mtime_ns}"
