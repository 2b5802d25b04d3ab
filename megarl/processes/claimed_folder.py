"""A private temporary folder that goes with this process. If all is killed, the next claim removes it."""

import fcntl
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from megarl.processes.exit_with_parent import dismiss, shell_reading_from_us

_OTHER_FILES = "other-files"
_SWEEP = f'read _; xargs -r -d "\\n" rm -f -- <"$1/{_OTHER_FILES}"; rm -rf -- "$1"'


@contextmanager
def claimed_folder(parent: Path, prefix: str) -> Iterator[Path]:
    """It is locked while this process lives.

    A lock holds across containers, where a process id means nothing.
    """
    parent.mkdir(parents=True, exist_ok=True)
    root = Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
    (root / _OTHER_FILES).touch()
    for marker in parent.glob(f"{prefix}*/lock"):
        with suppress(OSError), marker.open("r+") as other:
            fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if marker.stat().st_uid == root.stat().st_uid:
                _remove(marker.parent)
    sweeper = shell_reading_from_us(_SWEEP, str(root))  # should this process be killed
    try:
        with (root / "new").open("w") as lock:
            with suppress(OSError):  # where nothing can be locked, nothing is removed either
                fcntl.flock(lock, fcntl.LOCK_EX)
            (root / "new").rename(root / "lock")  # others never see it unlocked
            yield root
    finally:
        _remove(root)
        dismiss(sweeper)


def remove_with(root: Path, files: Iterable[Path]) -> None:
    """Has files elsewhere go when the claimed folder does."""
    with (root / _OTHER_FILES).open("a") as listed:
        listed.writelines(f"{file}\n" for file in files)


def _remove(root: Path) -> None:
    with suppress(FileNotFoundError):
        for file in (root / _OTHER_FILES).read_text().splitlines():
            Path(file).unlink(missing_ok=True)
    shutil.rmtree(root, ignore_errors=True)
