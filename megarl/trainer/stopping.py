"""Requests to stop at the next step boundary: a signal, the stop file or the time budget."""

import math
import os
import signal
import threading
import time
import weakref
from types import FrameType
from typing import Any

import psutil

from megarl.checkpoints.run_folder import RunFolder
from megarl.config.run import RunConfig
from megarl.distributed.groups import HostGroup
from megarl.distributed.ranks import Job
from megarl.processes import stop_signals

_OUT_OF_TIME = "run.max_hours"  # tools/slurm/job.sh looks for these words in `stop_reason`


class StopRequests:
    """Collects stop requests. While it is open, SIGTERM and Ctrl-C set a flag. A second Ctrl-C interrupts."""

    def __init__(self, config: RunConfig, folder: RunFolder, job: Job) -> None:
        self._folder, self._job = folder, job
        # The time budget counts from torchrun's start, so that it spans torchrun's restarts.
        launcher_pid = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else os.getpid()
        age = time.time() - (config.started or psutil.Process(launcher_pid).create_time())
        self._deadline = time.monotonic() - age + 3600 * (config.max_hours or math.inf)
        self.signal: str | None = None  # received by this rank, or reported by a generating rank
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> "StopRequests":
        if self._job.rank == 0:
            self._folder.remove(["stop_reason"])
        if threading.current_thread() is threading.main_thread():
            self._handlers = {n: signal.signal(n, self._on_signal) for n in (signal.SIGINT, signal.SIGTERM)}
            # For a user's multiprocessing. The hook stays for good, so it must not keep the job alive.
            restore = weakref.WeakMethod(self._restore_handlers)
            os.register_at_fork(after_in_child=lambda: (method := restore()) and method())
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._restore_handlers()
        stop_signals.reset()
        if isinstance(error, Exception):
            self.clear_stopped_status()

    def agree_on_reason(self, ranks: HostGroup, seconds_needed: float) -> str | None:
        """The reason to stop now, equal on all ranks. `seconds_needed` covers another step and its save."""
        reason = self._local_request()
        if not reason and time.monotonic() + seconds_needed > self._deadline:
            reason = _OUT_OF_TIME
        # A request outranks the time budget, after which the job may be requeued.
        return ranks.reduce(reason, lambda first, second: second if first == _OUT_OF_TIME else first)

    def record_stop(self, reason: str) -> None:
        """Marks the run as stopped. Call it after saving, so that the request survives a failed save."""
        reason = self._local_request() or reason  # one may have come during the save
        self._folder.write_text("stop_reason", f"{reason}\n")
        (self._folder.path / "stop").unlink(missing_ok=True)
        self._folder.set_status("stopped")

    def ignore_requests(self) -> None:
        """Ignores stop requests from here on, because the last step is done."""
        (self._folder.path / "stop").unlink(missing_ok=True)
        for number in self._handlers:
            signal.signal(number, lambda *unused: None)

    def clear_stopped_status(self) -> None:
        """Undoes a signal's "stopped" status after a failure: torchrun sends SIGTERM when a rank fails."""
        if self.signal:
            self._folder.set_status("running")

    def _restore_handlers(self) -> None:
        handlers, self._handlers = self._handlers, {}
        for number, handler in handlers.items():
            signal.signal(number, handler)

    def _local_request(self) -> str | None:
        if self._job.rank == 0 and (self._folder.path / "stop").exists():
            return "the stop file"
        return self.signal

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and self.signal == "SIGINT":
            raise KeyboardInterrupt
        self.signal = signal.Signals(number).name
        stop_signals.note_signal(number)
        self._folder.set_status("stopped")  # now, as SIGKILL may come before the step ends
        if number == signal.SIGINT and self._job.rank == 0:
            os.write(2, b"\nStopping, and saving the finished steps. Press Ctrl-C again to quit at once.\n")
