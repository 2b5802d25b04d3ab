"""A private temporary folder that is removed when this process ends, or else when the next is claimed."""

import fcntl
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from megarl.processes.exit_with_parent import kill_shell, start_watcher_shell

_OTHER_FILES = "other-files"
_SWEEP = f'read _; xargs -r -d "\\n" rm -f -- <"$1/{_OTHER_FILES}"; rm -rf -- "$1"'


@contextmanager
def claimed_folder(parent: Path, prefix: str) -> Iterator[Path]:
    """Yields a folder that this process keeps locked. Unlike a process id, a lock works across containers."""
    parent.mkdir(parents=True, exist_ok=True)
    root = Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
    (root / _OTHER_FILES).touch()
    for marker in parent.glob(f"{prefix}*/lock"):
        with suppress(OSError), marker.open("r+") as other:
            fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if marker.stat().st_uid == root.stat().st_uid:
                _remove(marker.parent)
    sweeper = start_watcher_shell(_SWEEP, str(root))  # cleans up if this process is killed
    try:
        with (root / "new").open("w") as lock:
            with suppress(OSError):  # without `flock`, no other process can remove the folder either
                fcntl.flock(lock, fcntl.LOCK_EX)
            (root / "new").rename(root / "lock")  # others never see it unlocked
            yield root
    finally:
        _remove(root)
        kill_shell(sweeper)


def remove_with(root: Path, files: Iterable[Path]) -> None:
    """Registers files elsewhere, to be removed together with the claimed folder `root`."""
    with (root / _OTHER_FILES).open("a") as listed:
        listed.writelines(f"{file}\n" for file in files)


def _remove(root: Path) -> None:
    with suppress(FileNotFoundError):
        for file in (root / _OTHER_FILES).read_text().splitlines():
            Path(file).unlink(missing_ok=True)
    shutil.rmtree(root, ignore_errors=True)
