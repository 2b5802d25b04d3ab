"""A run's checkpoint folders: each appears whole or not at all, and is checked before it is used."""

import json
import logging
import os
import re
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from megarl.distributed import HostGroup
from megarl.errors import RunError, UserError

logger = logging.getLogger(__name__)

FORMAT = 1
MANIFEST = "manifest.json"


def list_checkpoints(root: Path) -> list[Path]:
    """Newest first."""
    found = [path for path in root.glob("step_*") if re.fullmatch(r"step_\d+", path.name)]
    return sorted(found, key=lambda path: -int(path.name.removeprefix("step_")))


@contextmanager
def new_checkpoint(root: Path, step: int, keep: int, ranks: HostGroup) -> Iterator[Path]:
    """All ranks fill the folder. Older checkpoints go only once this one is on the disk."""
    final = root / f"step_{step:06}"
    partial = final.with_suffix(".partial")
    if ranks.rank == 0:
        for leftover in root.glob("step_*.partial"):
            shutil.rmtree(leftover)
        partial.mkdir(parents=True)
    ranks.barrier()
    yield partial
    names = ranks.broadcast(sorted(str(p.relative_to(partial)) for p in partial.rglob("*") if p.is_file()))
    own = {name: _checksum(partial / name) for name in names[ranks.rank :: ranks.size]}
    files = {name: checksum for part in ranks.gather(own) for name, checksum in part.items()}
    if ranks.rank == 0:
        (partial / MANIFEST).write_text(json.dumps({"format": FORMAT, "files": files}, indent=1))
        for path in (*partial.rglob("*"), partial):
            sync(path)
        partial.rename(final)
        sync(root)
        for old in list_checkpoints(root)[keep:]:
            shutil.rmtree(old.rename(old.with_suffix(".partial")))
    ranks.barrier()


def newest_whole(root: Path, ranks: HostGroup | None = None) -> Path | None:
    """Damaged ones are named. `ranks` share the reading."""
    rank, size = (ranks.rank, ranks.size) if ranks else (0, 1)
    damaged: dict[Path, str] = {}
    for folder in ranks.broadcast(list_checkpoints(root)) if ranks else list_checkpoints(root):
        own = damage(folder, slice(rank, None, size))
        if problem := (ranks.first(own) if ranks else own):
            damaged[folder] = problem
            continue
        for bad, problem in damaged.items() if rank == 0 else ():
            logger.warning(f"the checkpoint {bad} is damaged ({problem}), so {folder.name} is used")
        return folder
    if damaged:
        problems = "; ".join(f"{bad.name}: {problem}" for bad, problem in damaged.items())
        raise UserError(f"every checkpoint in {root} is damaged ({problems}). Move them away to start over")
    return None


def set_aside_after(whole: Path) -> None:
    """The newer ones are damaged, and their steps are about to be saved again."""
    found = list_checkpoints(whole.parent)
    for bad in found[: found.index(whole)]:
        shutil.rmtree(bad.with_suffix(".damaged"), ignore_errors=True)
        bad.rename(bad.with_suffix(".damaged"))


def damage(folder: Path, share: slice = slice(None)) -> str | None:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if manifest["format"] > FORMAT:
            raise UserError(f"{folder} was saved by a newer megarl")
        for name, checksum in list(manifest["files"].items())[share]:
            if _checksum(folder / name) != checksum:
                return f"{name} has changed since it was written"
    except FileNotFoundError as error:
        return f"{Path(error.filename).name} is missing"
    except OSError as error:  # the file system's fault, which may pass
        raise RunError(f"cannot read the checkpoint {folder}: {error}") from error
    except (ValueError, LookupError, TypeError, AttributeError):
        return f"{MANIFEST} is unreadable"
    return None


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _checksum(path: Path) -> str:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            crc = zlib.crc32(block, crc)
        return f"{file.tell()}:{crc:08x}"
