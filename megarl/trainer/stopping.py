"""Requests to stop at the next step boundary: a signal, the stop file or the time budget."""

import math
import os
import signal
import threading
import time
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
    """While it is open, SIGTERM and Ctrl-C only note a request. A second Ctrl-C interrupts."""

    def __init__(self, config: RunConfig, folder: RunFolder, job: Job) -> None:
        self._folder, self._job = folder, job
        launch = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else os.getpid()  # across restarts
        age = time.time() - psutil.Process(launch).create_time()
        self._deadline = time.monotonic() - age + 3600 * (config.max_hours or math.inf)
        self.signal: str | None = None  # that this rank has got, or has heard of
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> "StopRequests":
        if self._job.rank == 0:
            self._folder.remove(["stop_reason"])
        if threading.current_thread() is threading.main_thread():
            self._handlers = {n: signal.signal(n, self._note) for n in (signal.SIGINT, signal.SIGTERM)}
            os.register_at_fork(after_in_child=self._restore_handlers)  # for a user's multiprocessing
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._restore_handlers()
        stop_signals.forget()
        if isinstance(error, Exception):
            self.retract()

    def agreed(self, ranks: HostGroup, seconds_needed: float) -> str | None:
        """Why to stop now, on all ranks alike. `seconds_needed` is for another step and its checkpoint."""
        own = self._request()
        if not own and time.monotonic() + seconds_needed > self._deadline:
            own = _OUT_OF_TIME
        # A request outranks the time budget, after which the job may be requeued.
        return ranks.reduce(own, lambda first, second: second if first == _OUT_OF_TIME else first)

    def granted(self, reason: str) -> None:
        """Only now, so that the request outlasts a failure while saving."""
        reason = self._request() or reason  # one may have come during the save
        self._folder.write_text("stop_reason", f"{reason}\n")
        (self._folder.path / "stop").unlink(missing_ok=True)
        self._folder.set_status("stopped")

    def finishing(self) -> None:
        """The last step is done, so a request changes nothing any more."""
        (self._folder.path / "stop").unlink(missing_ok=True)
        for number in self._handlers:
            signal.signal(number, lambda *unused: None)

    def retract(self) -> None:
        """torchrun also sends SIGTERM because a rank has failed, and that is no stop."""
        if self.signal:
            self._folder.set_status("running")

    def _restore_handlers(self) -> None:
        handlers, self._handlers = self._handlers, {}
        for number, handler in handlers.items():
            signal.signal(number, handler)

    def _request(self) -> str | None:
        if self._job.rank == 0 and (self._folder.path / "stop").exists():
            return "the stop file"
        return self.signal

    def _note(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and self.signal == "SIGINT":
            raise KeyboardInterrupt
        self.signal = signal.Signals(number).name
        stop_signals.note_signal(number)
        self._folder.set_status("stopped")  # now, as SIGKILL may come before the step ends
        if number == signal.SIGINT and self._job.rank == 0:
            os.write(2, b"\nStopping, and saving the finished steps. Press Ctrl-C again to quit at once.\n")
