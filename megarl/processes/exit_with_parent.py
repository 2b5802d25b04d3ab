"""Hooks that act when a process ends, even by SIGKILL."""

import ctypes
import signal
import subprocess

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_LIBC = ctypes.CDLL(None)
# Slurm sends SIGTERM to the shell too, and SIGKILL may follow for this process.
_IGNORE_STOP_SIGNALS = "trap '' TERM INT HUP; "


def die_with_parent() -> None:
    _LIBC.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)


def adopt_orphans() -> None:
    """Makes this process a subreaper: its orphaned descendants become its children, and not init's."""
    _LIBC.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def start_watcher_shell(script: str, *arguments: str) -> subprocess.Popen[bytes]:
    """Starts a shell whose standard input closes when this process ends. `$1` is the first of `arguments`."""
    command = ["/bin/sh", "-c", _IGNORE_STOP_SIGNALS + script, "sh", *arguments]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, process_group=0)


def kill_shell(shell: subprocess.Popen[bytes]) -> None:
    with shell:  # closes its input and waits for it, after the kill
        shell.kill()
