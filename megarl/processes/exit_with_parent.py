"""Ways to act when a process ends, even by SIGKILL."""

import ctypes
import signal
import subprocess

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_LIBC = ctypes.CDLL(None)
# Slurm sends SIGTERM to the shell too, and SIGKILL may follow for this process.
_OUTLIVE_STOPS = "trap '' TERM INT HUP; "


def die_with_parent() -> None:
    _LIBC.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)


def adopt_orphans() -> None:
    """Descendants whose parents have ended become this process's children, and not init's."""
    _LIBC.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def shell_reading_from_us(script: str, *arguments: str) -> subprocess.Popen[bytes]:
    """A shell whose standard input closes when this process ends. `$1` is the first argument."""
    command = ["/bin/sh", "-c", _OUTLIVE_STOPS + script, "sh", *arguments]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, process_group=0)


def dismiss(shell: subprocess.Popen[bytes]) -> None:
    shell.kill()
    shell.wait()
    if shell.stdin:
        shell.stdin.close()
