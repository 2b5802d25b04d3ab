"""A scratch folder for each forked process, which is removed when the process ends for any reason.

A process creates its folder only if it needs one. The folders of the processes that it forks have its
folder's path as their prefix, so they are removed with it.
"""

import glob
import os
import secrets
import subprocess
import tempfile

_assigned: str | None = None


def new_path() -> str:
    prefix = _assigned or os.path.join(tempfile.gettempdir(), "megarl-scratch")
    return f"{prefix}-{secrets.token_hex(8)}"


def assign(path: str) -> None:
    global _assigned
    _assigned = path


def create() -> str:
    assert _assigned, "only a forked process has a scratch folder"
    os.mkdir(_assigned, 0o700)
    return _assigned


def remove(path: str) -> None:
    for folder in glob.glob(glob.escape(path) + "*"):
        try:
            os.rmdir(folder)  # most are empty
        except OSError:
            # A program may nest folders too deeply for `shutil.rmtree`, or make them unreadable.
            for command in (["chmod", "-R", "u+rwx", folder], ["rm", "-rf", folder]):
                subprocess.run(command, env={"PATH": os.defpath}, stderr=subprocess.DEVNULL)
