"""A run's checkpoint folders: each appears whole or not at all, and is checked before it is used."""

import json
import logging
import re
import shutil
import zlib
from contextlib import suppress
from itertools import count
from pathlib import Path

from megarl.checkpoints.ownership import sync
from megarl.compat.dist_checkpoint import WrittenFile
from megarl.distributed.groups import HostGroup
from megarl.errors import RunError, UserError

logger = logging.getLogger(__name__)

FORMAT = 1
MANIFEST = "manifest.json"


def list_checkpoints(root: Path) -> list[Path]:
    """Newest first."""
    found = [path for path in root.glob("step_*") if re.fullmatch(r"step_\d+", path.name)]
    # What is left of a removed one, if the user had put files there, is no checkpoint.
    found = [path for path in found if any((path / name).exists() for name in (MANIFEST, "tensors"))]
    return sorted(found, key=lambda path: -int(path.name.removeprefix("step_")))


def begin_checkpoint(root: Path, step: int, ranks: HostGroup) -> Path:
    """A folder for all ranks to fill, which counts for nothing until it is committed."""
    partial = root / f"step_{step:06}.partial"
    if ranks.rank == 0:
        for leftover in root.glob("step_*.partial"):
            shutil.rmtree(leftover)
        for leftover in root.glob("step_*.removing"):
            _remove(leftover)
        partial.mkdir(parents=True)
    ranks.barrier()
    return partial


def commit_checkpoint(partial: Path, own: WrittenFile, keep: int, ranks: HostGroup) -> None:
    """Older checkpoints go only once this one is on the disk. Rank 0 wrote all but the ranks' `own` files."""
    large = {each.path: _describe(each.size, each.crc) for each in ranks.gather(own)}
    if ranks.rank == 0:
        small = {path: _checksum(path) for path in partial.rglob("*") if path.is_file() and path not in large}
        files = {str(path.relative_to(partial)): checksum for path, checksum in (large | small).items()}
        (partial / MANIFEST).write_text(json.dumps({"format": FORMAT, "files": files}, indent=1))
        for path in (*partial.rglob("*"), partial):
            sync(path)
        if partial.with_suffix("").exists():  # with files of the user's
            _rename_aside(partial.with_suffix(""), "kept")
        partial.rename(partial.with_suffix(""))
        sync(partial.parent)
        for old in list_checkpoints(partial.parent)[keep:]:
            if not old.is_symlink():  # which the user has made, to another run's checkpoint
                _remove(old.rename(old.with_suffix(".removing")))
    ranks.barrier()


def _remove(folder: Path) -> None:
    """Only the files in its manifest. If others are left, the folder gets its name back."""
    with suppress(FileNotFoundError, ValueError, LookupError, TypeError):
        listed = json.loads((folder / MANIFEST).read_bytes())["files"]
        own = [folder / name for name in listed if (folder / name).resolve().is_relative_to(folder.resolve())]
        for path in (*own, folder / MANIFEST):
            path.unlink(missing_ok=True)
    for path in (*sorted(folder.rglob("*"), reverse=True), folder):
        if path.is_dir() and not path.is_symlink() and not any(path.iterdir()):
            path.rmdir()
    if folder.exists() and not folder.with_suffix("").exists():
        folder.rename(folder.with_suffix(""))


def _rename_aside(folder: Path, why: str) -> None:
    names = (folder.with_suffix(f".{why}" + (f"-{number}" if number > 1 else "")) for number in count(1))
    folder.rename(next(name for name in names if not name.exists()))


def newest_whole(root: Path, ranks: HostGroup | None = None) -> Path | None:
    """Damaged ones are named. `ranks` share the reading.

    The manifest lists the ranks' files first and in order. So at the same layout each rank checks the
    file that it will load, and the load finds it in the node's page cache.
    """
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
        _rename_aside(bad, "damaged")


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


def _checksum(path: Path) -> str:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            crc = zlib.crc32(block, crc)
        return _describe(file.tell(), crc)


def _describe(size: int, crc: int) -> str:
    return f"{size}:{crc:08x}"
