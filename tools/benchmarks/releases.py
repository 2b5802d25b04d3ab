"""An earlier commit's code, to be timed beside this checkout's in the same environment."""

import io
import subprocess
import tarfile
from pathlib import Path

RELEASE = "2cbe135"
ROOT = Path(__file__).parents[2]


def tree_of(trainer: str, scratch: Path) -> Path:
    """The folder to run `python -m` in, which decides whose megarl is imported."""
    if trainer != RELEASE:
        return ROOT
    if not (folder := scratch / f"{RELEASE}-code").exists():
        archive = subprocess.check_output(["git", "archive", RELEASE, "megarl", "recipes"], cwd=ROOT)
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(folder, filter="data")
    return folder
