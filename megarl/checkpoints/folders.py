"""A run's checkpoint folders. Each is committed atomically, and its checksums are verified before use."""

import json
import logging
import re
import shutil
import zlib
from contextlib import suppress
from itertools import count
from pathlib import Path

from megarl.checkpoints.ownership import sync
from megarl.checkpoints.state import STATE_FILE
from megarl.compat.dist_checkpoint import WrittenFile
from megarl.distributed.groups import HostGroup
from megarl.errors import RunError, UserError

logger = logging.getLogger(__name__)

FORMAT = 1
MANIFEST = "manifest.json"


def list_checkpoints(root: Path) -> list[Path]:
    """The committed checkpoints in `root`, newest first."""
    named = [path for path in root.glob("step_*") if re.fullmatch(r"step_\d+", path.name)]
    # A removed checkpoint's folder remains if the user had put files in it. Skip those.
    checkpoints = [path for path in named if any((path / name).exists() for name in (MANIFEST, "tensors"))]
    return sorted(checkpoints, key=lambda path: -int(path.name.removeprefix("step_")))


def begin_checkpoint(root: Path, step: int, ranks: HostGroup) -> Path:
    """Creates a `.partial` folder for all ranks to fill. A resume ignores it until it is committed."""
    partial = root / f"step_{step:06}.partial"
    if ranks.rank == 0:
        for leftover in root.glob("step_*.partial"):
            shutil.rmtree(leftover)
        for leftover in root.glob("step_*.removing"):
            _remove(leftover)
        partial.mkdir(parents=True)
    ranks.barrier()
    return partial


def commit_checkpoint(partial: Path, written: WrittenFile, keep: int, ranks: HostGroup) -> None:
    """Syncs and renames the checkpoint, then prunes old ones. `written` is this rank's tensor file."""
    # Each rank has checksummed its own tensor file. Rank 0 wrote all the other files.
    large = {file.path: _format_checksum(file.size, file.crc) for file in ranks.gather(written)}
    if ranks.rank == 0:
        small = {path: _checksum(path) for path in partial.rglob("*") if path.is_file() and path not in large}
        files = {str(path.relative_to(partial)): checksum for path, checksum in (large | small).items()}
        (partial / MANIFEST).write_text(json.dumps({"format": FORMAT, "files": files}, indent=1))
        for path in (*partial.rglob("*"), partial):
            sync(path)
        if partial.with_suffix("").exists():  # left over, with the user's files in it
            _rename_aside(partial.with_suffix(""), "kept")
        partial.rename(partial.with_suffix(""))
        sync(partial.parent)
        for old in list_checkpoints(partial.parent)[keep:]:
            if not old.is_symlink():  # a symlink is the user's, and leads to another run's checkpoint
                _remove(old.rename(old.with_suffix(".removing")))
    ranks.barrier()


def _remove(folder: Path) -> None:
    """Deletes only the files in the manifest. If other files remain, the folder gets its name back."""
    with suppress(FileNotFoundError, ValueError, LookupError, TypeError):
        listed = json.loads((folder / MANIFEST).read_bytes())["files"]
        inside = [name for name in listed if (folder / name).resolve().is_relative_to(folder.resolve())]
        for name in (*inside, MANIFEST):
            (folder / name).unlink(missing_ok=True)
    for path in (*sorted(folder.rglob("*"), reverse=True), folder):
        if path.is_dir() and not path.is_symlink() and not any(path.iterdir()):
            path.rmdir()
    if folder.exists() and not folder.with_suffix("").exists():
        folder.rename(folder.with_suffix(""))


def _rename_aside(folder: Path, reason: str) -> None:
    names = (folder.with_suffix(f".{reason}" + (f"-{number}" if number > 1 else "")) for number in count(1))
    folder.rename(next(name for name in names if not name.exists()))


def newest_intact(root: Path, ranks: HostGroup | None = None) -> Path | None:
    """Returns the newest undamaged checkpoint, and warns of damaged newer ones. `ranks` share the reading.

    The manifest lists the ranks' files first and in order. So at the same layout each rank checks the file
    that it will load, and the load finds it in the node's page cache.
    """
    rank, size = (ranks.rank, ranks.size) if ranks else (0, 1)
    damaged: dict[Path, str] = {}
    for folder in ranks.broadcast(list_checkpoints(root)) if ranks else list_checkpoints(root):
        local_problem = damage(folder, slice(rank, None, size))
        if problem := (ranks.first(local_problem) if ranks else local_problem):
            damaged[folder] = problem
            continue
        for bad, problem in damaged.items() if rank == 0 else ():
            logger.warning(f"the checkpoint {bad} is damaged ({problem}), so {folder.name} is used")
        return folder
    if damaged:
        problems = "; ".join(f"{bad.name}: {problem}" for bad, problem in damaged.items())
        raise UserError(f"every checkpoint in {root} is damaged ({problems}). Move them away to start over")
    return None


def find_checkpoint(path: Path, ranks: HostGroup | None = None) -> Path:
    """Verifies the checkpoint at `path`, or finds the newest one of the run there."""
    if not (path / STATE_FILE).exists():
        if found := newest_intact(path / "checkpoints", ranks) or newest_intact(path, ranks):
            return found
        raise UserError(f"there is no checkpoint in {path}")
    problem = damage(path, slice(ranks.rank, None, ranks.size) if ranks else slice(None))
    if problem := ranks.first(problem) if ranks else problem:
        raise UserError(f"{path} is damaged: {problem}")
    return path


def set_aside_after(intact: Path) -> None:
    """Renames the damaged checkpoints that are newer than `intact`, as their steps will be saved again."""
    checkpoints = list_checkpoints(intact.parent)
    for bad in checkpoints[: checkpoints.index(intact)]:
        _rename_aside(bad, "damaged")


def damage(folder: Path, share: slice = slice(None)) -> str | None:
    """Verifies a `share` of the checkpoint's files. Returns what is wrong, or None."""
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
        return _format_checksum(file.tell(), crc)


def _format_checksum(size: int, crc: int) -> str:
    return f"{size}:{crc:08x}"
