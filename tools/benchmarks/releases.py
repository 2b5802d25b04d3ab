"""An earlier commit's code, to be timed beside this checkout's in the same environment."""

import io
import subprocess
import sys
import tarfile
from pathlib import Path

RELEASES = ("2cbe135", "9c9c794")
RELEASE = RELEASES[-1]
ROOT = Path(__file__).parents[2]


def tree_of(trainer: str, scratch: Path) -> Path:
    """The folder to run `python -m` in, which decides whose megarl is imported."""
    if trainer not in RELEASES:
        return ROOT
    if not (folder := scratch / f"{trainer}-code").exists():
        command = ["git", "archive", trainer, "megarl", "recipes"]
        archive = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE)
        if archive.returncode:
            sys.exit(f"this checkout lacks commit {trainer}; fetch it, or leave it out of the comparison")
        with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
            files.extractall(folder, filter="data")
    return folder
