"""Whether a signal that stops the job has also spoilt work in progress.

Slurm sends SIGTERM to every process of a job: agents, their tools, graders and any server beside them. What
fails from then on says nothing about the policy, and a restart may outlast the job's grace period. So a step
in which a stop signal and a failure meet is given up, and is played again after the resume.

The state is the process's, as signals are.
"""

import math
import signal
import time

STOP_SIGNALS = (signal.SIGTERM, signal.SIGKILL, signal.SIGINT, signal.SIGHUP)

_SKEW_SECONDS = 5  # by which other processes may get their signal before this one

_signalled_at, _failed_at = math.inf, -math.inf


def note_signal() -> None:
    global _signalled_at
    _signalled_at = min(_signalled_at, time.monotonic())


def note_failure() -> None:
    global _failed_at
    _failed_at = time.monotonic()


def was_signalled() -> bool:
    return _signalled_at < math.inf


def has_spoilt_work() -> bool:
    return _failed_at >= _signalled_at - _SKEW_SECONDS


def forget() -> None:
    """At the end of a run, as the process may begin another."""
    global _signalled_at, _failed_at
    _signalled_at, _failed_at = math.inf, -math.inf
