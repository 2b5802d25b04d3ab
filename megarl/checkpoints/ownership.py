"""The record of which files in a folder are megarl's. No other file is ever deleted or overwritten.

- A file is entered in the record before it is written.
- What stands in the way of a write, or is no longer current, moves to `previous/N/`.
- Moves that belong together are listed in a journal first, so the next start completes those that a kill cut
  short.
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
class OwnFile:
    name: str  # relative to the folder
    step: int | None = None  # that it belongs to
    stamp: str | None = None  # of its contents, which tells whether the user has changed it
    is_lasting: bool = False  # it stays when a run starts over


@dataclass
class _Journal:
    moves: list[tuple[str, str]] = field(default_factory=list)
    removals: list[str] = field(default_factory=list)  # after the moves
    record: list[OwnFile] = field(default_factory=list)  # once it is all done


class OwnedFolder:
    """One process at a time may change it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.files: dict[str, OwnFile] = {}

    def open(self) -> bool:
        """Reads the record and clears up after a kill. Returns whether there is a record."""
        with suppress(FileNotFoundError):
            stored = json.loads((self.path / _JOURNAL).read_bytes())
            self._carry_out(_Journal(**stored | {"record": [OwnFile(**each) for each in stored["record"]]}))
        for leftover in (*self.path.glob(f"{UNFINISHED}*"), *self.path.glob(f"*/{UNFINISHED}*")):
            if leftover.parent == self.path or not (leftover.parent / RECORD).exists():  # else another run's
                shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink()
        if not (self.path / RECORD).exists():
            return False
        *lines, cut_short = (self.path / RECORD).read_text().split("\n")
        self.files = {each.name: each for each in (OwnFile(**json.loads(line)) for line in lines)}
        if cut_short:
            self._write_record(self.files.values())
        return True

    def is_foreign(self, name: str) -> bool:
        """Whether a file stands there that megarl has not written, or that has been edited since."""
        own = self.files.get(name)
        if not os.path.lexists(self.path / name):
            return False
        return own is None or (own.stamp is not None and own.stamp != _stamp(self.path / name))

    def claim(self, name: str, step: int | None = None, is_lasting: bool = False) -> Path:
        """The path of a file that is about to be written, or appended to."""
        self.make_folder(str(Path(name).parent))
        if self.is_foreign(name):
            self._move_out_of_the_way(name)
        self.adopt([OwnFile(name, step, is_lasting=is_lasting)])
        return self.path / name

    def make_folder(self, name: str) -> None:
        for each in (*Path(name).parents, Path(name)):
            if (self.path / each).is_file():
                self._move_out_of_the_way(str(each))
        (self.path / name).mkdir(parents=True, exist_ok=True)

    def record(self, name: str) -> None:
        """For a file that a library has just made, under a name of its own choosing."""
        self.adopt([OwnFile(name)])

    def write_text(self, name: str, text: str, is_lasting: bool = False) -> None:
        replace_text(path := self.claim(name, is_lasting=is_lasting), text)
        if not is_lasting:  # which are rewritten often, and by nobody else
            self.adopt([OwnFile(name, stamp=_stamp(path))])

    def adopt(self, files: Iterable[OwnFile]) -> None:
        if new := [each for each in files if self.files.get(each.name) != each]:
            with (self.path / RECORD).open("a") as record:
                record.write("".join(json.dumps(vars(each)) + "\n" for each in new))
            self.files |= {each.name: each for each in new}

    def keep_for_good(self, names: Iterable[str]) -> None:
        """`publish` will move these files to `previous/`, as it deletes only those with a stamp."""
        self.adopt([replace(self.files[name], stamp=None) for name in names])

    @contextmanager
    def recording(self, name: str) -> Iterator[None]:
        """Records the files that a user's plug-in makes meanwhile, in the folder `name`."""
        before = set((self.path / name).rglob("*"))
        try:
            yield
        finally:
            made = [path for path in set((self.path / name).rglob("*")) - before if not path.is_dir()]
            self.adopt(OwnFile(str(path.relative_to(self.path))) for path in sorted(made))

    def remove(self, names: Collection[str]) -> None:
        own = [name for name in names if name in self.files and not self.is_foreign(name)]
        if own:
            self._commit(_Journal(removals=own, record=self._all_but(own)))

    def set_aside(self, names: Collection[str]) -> Path:
        """Returns the folder that now holds them."""
        archive = self._new_archive()
        moves = [(name, f"{archive}/{name}") for name in names]
        self._commit(_Journal(moves, record=self._all_but(names)))
        return self.path / archive

    def new_staging_folder(self) -> Path:
        """A new name each time, as other nodes may remember the last one."""
        (staging := self.path / f"{UNFINISHED}{secrets.token_hex(8)}").mkdir()
        return staging

    def publish(self, staging: Path, step: int, keeps_old: bool, stays_out: Collection[str]) -> Path | None:
        """Each folder in `staging` replaces the one with its name. Returns where the old ones are.

        All old folders leave before any new one comes, so a new one is never seen beside an old one. The
        user's files in them come back, but for those that match `stays_out`. Without `keeps_old`, our
        unchanged files in the old folders are deleted.
        """
        names, archive = sorted(os.listdir(staging), reverse=True), self._new_archive()
        new = [path.relative_to(staging) for path in staging.rglob("*") if path.is_file()]
        old = [name for name in self.files if Path(name).parts[0] in names]
        journal = _Journal(
            [(name, f"{archive}/{name}") for name in names if os.path.lexists(self.path / name)]
        )
        journal.moves += [(f"{staging.name}/{name}", name) for name in names]
        real = [name for name in names if (self.path / name).is_dir() and not (self.path / name).is_symlink()]
        ours = {Path(*name.parts[:2]) for name in (*map(Path, old), *new)}
        for entry in (Path(name, each) for name in real for each in os.listdir(self.path / name)):
            if entry not in ours and not any(map(entry.match, stays_out)):
                journal.moves.append((f"{archive}/{entry}", str(entry)))
        if not keeps_old:
            unchanged = [name for name in old if self.files[name].stamp and not self.is_foreign(name)]
            journal.removals = [f"{archive}/{name}" for name in unchanged]
        journal.record = [
            *self._all_but(old),
            *(OwnFile(str(each), step, _stamp(staging / each)) for each in new),
        ]
        for path in (*(staging / each for each in new), *(staging / name for name in names)):
            sync(path)
        self._commit(journal)
        return self.path / archive if (self.path / archive).exists() else None

    def _move_out_of_the_way(self, name: str) -> None:
        logger.info(f"{self.path / name} was in the way, and has moved to {self.set_aside([name])}.")
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)

    def _all_but(self, names: Collection[str]) -> list[OwnFile]:
        gone = set(names)
        return [each for name, each in self.files.items() if name not in gone]

    def _new_archive(self) -> str:
        parent = next(
            name for name in map("previous{}".format, ("", "-runs")) if not (self.path / name).is_file()
        )
        return next(name for n in count(1) if not os.path.lexists(self.path / (name := f"{parent}/{n}")))

    def _commit(self, journal: _Journal) -> None:
        replace_text(self.path / _JOURNAL, json.dumps(journal, default=vars))
        self._carry_out(journal)

    def _carry_out(self, journal: _Journal) -> None:
        """It may be repeated. Empty folders go last, as one of them shows that its move has been made."""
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

    def _write_record(self, files: Iterable[OwnFile]) -> None:
        self.files = {each.name: each for each in files}
        replace_text(
            self.path / RECORD, "".join(json.dumps(vars(each)) + "\n" for each in self.files.values())
        )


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
    """A copy of a large file has another stamp, and is then kept where the original would be deleted."""
    if not path.is_file():
        return ""
    status = path.stat()
    is_small = status.st_size <= _CHECKSUMMED_BYTES
    return f"{status.st_size}:{zlib.crc32(path.read_bytes()) if is_small else status.st_mtime_ns}"
