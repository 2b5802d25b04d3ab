"""Tracks whether a signal that stops the job has also invalidated the rollout in progress.

Slurm sends SIGTERM to every process of a job: agents, their tools, graders and any server beside them. Later
failures say nothing about the policy, and a restart may outlast the job's grace period. So a step with both a
stop signal and a failure is abandoned, and is run again after the resume.

SIGKILL usually follows SIGTERM after 30 seconds. So a rollout that is still running a while after SIGTERM is
abandoned too, which leaves time to save the earlier steps. Like signals, this state is process-wide.
"""

import math
import signal
import time

STOP_SIGNALS = (signal.SIGTERM, signal.SIGKILL, signal.SIGINT, signal.SIGHUP)

_SKEW_SECONDS = 5  # other processes may get their signal this much earlier
_ROLLOUT_SECONDS = 10  # how long a rollout may continue after SIGTERM

_signalled_at, _failed_at, _rollout_deadline = math.inf, -math.inf, math.inf


def note_signal(number: int) -> None:
    global _signalled_at, _rollout_deadline
    _signalled_at = min(_signalled_at, time.monotonic())
    if number == signal.SIGTERM:
        _rollout_deadline = min(_rollout_deadline, time.monotonic() + _ROLLOUT_SECONDS)


def note_failure() -> None:
    global _failed_at
    _failed_at = time.monotonic()


def was_signalled() -> bool:
    return _signalled_at < math.inf


def must_give_up_rollout() -> bool:
    return _failed_at >= _signalled_at - _SKEW_SECONDS or time.monotonic() > _rollout_deadline


def reset() -> None:
    """Clears the state at the end of a run, as the process may start another."""
    global _signalled_at, _failed_at, _rollout_deadline
    _signalled_at, _failed_at, _rollout_deadline = math.inf, -math.inf, math.inf
