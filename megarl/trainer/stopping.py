"""Requests to stop at the next step boundary: a signal, the stop file or the time budget."""

import os
import signal
import threading
import time
from pathlib import Path
from types import FrameType
from typing import Any

import psutil

from megarl.config import RunConfig
from megarl.distributed import Mesh
from megarl.trainer.directory import set_status

_OUT_OF_TIME = "run.max_hours"  # tools/slurm/job.sh looks for these words in `stop_reason`


class StopRequests:
    """While it is open, SIGTERM and Ctrl-C only note a request. A second Ctrl-C interrupts."""

    def __init__(self, config: RunConfig, mesh: Mesh) -> None:
        self._folder, self._mesh = Path(config.dir), mesh
        launch = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else os.getpid()  # across restarts
        age = time.time() - psutil.Process(launch).create_time()
        self._deadline = config.max_hours and time.monotonic() - age + 3600 * config.max_hours
        self._signal: str | None = None
        self._reason: str | None = None
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> "StopRequests":
        if self._mesh.rank == 0:
            (self._folder / "stop_reason").unlink(missing_ok=True)
        if threading.current_thread() is threading.main_thread():
            self._handlers = {n: signal.signal(n, self._note) for n in (signal.SIGINT, signal.SIGTERM)}
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        if isinstance(error, Exception):
            self.retract()

    def agreed(self, seconds_needed: float) -> str | None:
        """Why to stop now, on all ranks alike. `seconds_needed` is for another step and its checkpoint."""
        own = self._request()
        if not own and self._deadline and time.monotonic() + seconds_needed > self._deadline:
            own = _OUT_OF_TIME
        reasons = [reason for reason in self._mesh.gather(own) if reason]
        # A request outranks the time budget, after which the job may be requeued.
        requests = [reason for reason in reasons if reason != _OUT_OF_TIME]
        self._reason = next(iter(requests or reasons), None)
        return self._reason

    def granted(self) -> None:
        """Only now, so that the request outlasts a failure while saving."""
        reason = self._request() or self._reason  # one may have come during the save
        (self._folder / "stop_reason").write_text(f"{reason}\n")
        (self._folder / "stop").unlink(missing_ok=True)
        set_status(self._folder, "stopped")

    def finishing(self) -> None:
        """The last step is done, so a request changes nothing any more."""
        (self._folder / "stop").unlink(missing_ok=True)
        for number in self._handlers:
            signal.signal(number, lambda *unused: None)

    def retract(self) -> None:
        """torchrun also sends SIGTERM because a rank has failed, and that is no stop."""
        if self._signal:
            set_status(self._folder, "running")

    def _request(self) -> str | None:
        if self._mesh.rank == 0 and (self._folder / "stop").exists():
            return "the stop file"
        return self._signal

    def _note(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and self._signal == "SIGINT":
            raise KeyboardInterrupt
        self._signal = signal.Signals(number).name
        set_status(self._folder, "stopped")  # now, as SIGKILL may come before the step ends
        if number == signal.SIGINT and self._mesh.rank == 0:
            os.write(2, b"\nStopping after this step. Press Ctrl-C again to quit at once.\n")
