"""A temporary folder for each forked process, which goes when that process ends, however it ends.

A process makes its folder only if it needs one. The folders of the processes that it forks in turn have
names that begin with its own, so they go with it.
"""

import glob
import os
import secrets
import subprocess
import tempfile

_own: str | None = None


def new_path() -> str:
    prefix = _own or os.path.join(tempfile.gettempdir(), "megarl-scratch")
    return f"{prefix}-{secrets.token_hex(8)}"


def set_own(path: str) -> None:
    global _own
    _own = path


def make_own() -> str:
    assert _own, "only a forked process has a scratch folder"
    os.mkdir(_own, 0o700)
    return _own


def remove(path: str) -> None:
    for folder in glob.glob(glob.escape(path) + "*"):
        try:
            os.rmdir(folder)  # most are empty
        except OSError:
            # A program may nest folders too deeply for `shutil.rmtree`, or make them unreadable.
            for command in (["chmod", "-R", "u+rwx", folder], ["rm", "-rf", folder]):
                subprocess.run(command, env={"PATH": os.defpath}, stderr=subprocess.DEVNULL)
