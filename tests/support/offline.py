"""Calls a test's function in a process whose only network is its own loopback."""

import fcntl
import importlib
import os
import socket
import struct
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.running import run

_UNSHARE = ["unshare", "--map-root-user", "--net", "--mount"]
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1


def call_offline(module, function, *arguments, python=sys.executable, **options):
    if subprocess.run([*_UNSHARE, "true"], capture_output=True).returncode:
        pytest.skip("needs user namespaces")
    run(
        [*_UNSHARE, python, "-m", "tests.support.offline", module, function.__name__, *arguments],
        **options,
    )


def enter_scratch_root(folder):
    """Inside `call_offline`, makes `folder` the root, in which the machine's own top folders appear."""
    here = Path.cwd()
    for path in Path("/").iterdir():
        inside = Path(folder, path.name)
        if path.is_symlink():
            inside.symlink_to(path.readlink())
        elif path.is_dir() and path.name not in ("logs", "tests"):
            inside.mkdir()
            subprocess.run(["mount", "--rbind", path, inside], check=True)
    os.chroot(folder)
    os.chdir(here)


if __name__ == "__main__":
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    getattr(importlib.import_module(sys.argv[1]), sys.argv[2])(*sys.argv[3:])
