"""Calls a test's function in a process whose only network is its own loopback."""

import fcntl
import importlib
import socket
import struct
import subprocess
import sys

import pytest

from tests.support.running import run

_UNSHARE = ["unshare", "--map-root-user", "--net"]
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1


def call_offline(module, function, *arguments, **options):
    if subprocess.run([*_UNSHARE, "true"], capture_output=True).returncode:
        pytest.skip("needs user namespaces")
    run(
        [*_UNSHARE, sys.executable, "-m", "tests.support.offline", module, function.__name__, *arguments],
        **options,
    )


if __name__ == "__main__":
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    getattr(importlib.import_module(sys.argv[1]), sys.argv[2])(*sys.argv[3:])
