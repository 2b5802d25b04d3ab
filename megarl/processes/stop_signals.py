"""Whether a signal that stops the job has also spoilt work in progress.

Slurm sends SIGTERM to every process of a job: agents, their tools, graders and any server beside them. What
fails from then on says nothing about the policy, and a restart may outlast the job's grace period. So a step
in which a stop signal and a failure meet is given up, and is played again after the resume.

SIGKILL usually follows SIGTERM after 30 seconds. So a rollout that is still going on a while after SIGTERM is
given up too, which leaves time to save the steps before it.

The state is the process's, as signals are.
"""

import math
import signal
import time

STOP_SIGNALS = (signal.SIGTERM, signal.SIGKILL, signal.SIGINT, signal.SIGHUP)

_SKEW_SECONDS = 5  # by which other processes may get their signal before this one
_ROLLOUT_SECONDS = 10  # for which a rollout may go on after SIGTERM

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


def forget() -> None:
    """At the end of a run, as the process may begin another."""
    global _signalled_at, _failed_at, _rollout_deadline
    _signalled_at, _failed_at, _rollout_deadline = math.inf, -math.inf, math.inf
