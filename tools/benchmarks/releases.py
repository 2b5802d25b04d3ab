"""An earlier commit's code, to be timed beside this checkout's in the same environment."""

import io
import subprocess
import sys
import tarfile
from pathlib import Path

RELEASE = "2cbe135"
ROOT = Path(__file__).parents[2]


def tree_of(trainer: str, scratch: Path) -> Path:
    """The folder to run `python -m` in, which decides whose megarl is imported."""
    if trainer != RELEASE:
        return ROOT
    if not (folder := scratch / f"{RELEASE}-code").exists():
        command = ["git", "archive", RELEASE, "megarl", "recipes"]
        archive = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE)
        if archive.returncode:
            sys.exit(f"this checkout lacks commit {RELEASE}; fetch it, or leave it out of --trainers")
        with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
            files.extractall(folder, filter="data")
    return folder
