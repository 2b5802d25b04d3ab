"""Saves the finished steps when a rank fails, whatever the other ranks are doing.

Their main threads may be stuck in a collective. So the failed rank writes a notice to the job's store, and a
listener thread on every rank acts on it. After an out-of-memory error, rank 0 also records a smaller token
budget and prints the only message, and all ranks exit. After any other error, the failed rank reports it.
"""

import contextlib
import dataclasses
import json
import threading
import time
from typing import NoReturn

from megarl.errors import OutOfMemory, is_full_disk, is_out_of_memory
from megarl.trainer.launch import exit_now, first_to_fail, print_error, suppress_errors
from megarl.trainer.out_of_memory import outside_micro_batch
from megarl.trainer.reporter import Reporter
from megarl.trainer.startup import RankContext
from megarl.trainer.steps import Steps

# Keys in the job's store: the failure, the number of ranks that have read it, and the signal to exit.
_NOTICE, _ACKNOWLEDGED, _ENDED = "shutdown/notice", "shutdown/heard", "shutdown/ended"
_POLL_SECONDS = 0.5
_ACKNOWLEDGE_SECONDS = 10


@dataclasses.dataclass(frozen=True)
class _Notice:
    out_of_memory: str | None = None  # the message
    smaller: int | None = None  # a smaller token budget for the restart


class Shutdown:
    """Tells all ranks of one rank's failure, and has the trainers save their finished steps."""

    def __init__(self, context: RankContext, reporter: Reporter, steps: Steps | None) -> None:
        """`steps` is None on a rank that only generates."""
        self._context, self._job, self._reporter, self._steps = context, context.job, reporter, steps
        self._closed = threading.Event()
        self._listener = threading.Thread(target=self._listen, daemon=True)

    def __enter__(self) -> "Shutdown":
        if self._job.size > 1:
            self._listener.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """Waits for a save that another rank's notice began, even after an error such as a timeout here."""
        if isinstance(error, Exception) and self._listener.is_alive():
            with contextlib.suppress(RuntimeError):  # the store's node is gone
                if self._job.store.check([_NOTICE]):
                    self._listener.join()
        self._closed.set()

    def after_failure(self, error: BaseException) -> None:
        """Called on a failed rank. Returns when the finished steps are saved, or cannot be saved."""
        if isinstance(error, OutOfMemory) or is_out_of_memory(error):
            self._exit_out_of_memory(error)
        first_to_fail()  # decided now, because cleaning up can make other ranks fail too
        is_hopeless = is_full_disk(error) or self._context.watchdog.has_lost_a_rank(error)
        can_save = isinstance(error, Exception) and not is_hopeless
        if can_save and (self._steps is None or self._steps.is_unsaved):
            self._notify_and_save(_Notice())

    def _exit_out_of_memory(self, error: BaseException) -> NoReturn:
        """Called on the rank that ran out of memory. A one-rank job raises, and a larger job exits."""
        failure = error if isinstance(error, OutOfMemory) else outside_micro_batch(error, self._job.rank)
        notice = _Notice(str(failure), failure.smaller if self._steps and self._steps.started else None)
        message = self._prepare_restart(notice) if self._job.size == 1 else str(failure)
        self._notify_and_save(notice)
        raise OutOfMemory(message, notice.smaller) from None

    def _notify_and_save(self, notice: _Notice) -> None:
        if self._job.size == 1:
            assert self._steps
            self._steps.rescue()
            return
        with contextlib.suppress(RuntimeError):  # the store's node is gone
            self._job.store.compare_set(_NOTICE, "", json.dumps(dataclasses.asdict(notice)))
            self._listener.join()

    def _listen(self) -> None:
        try:
            store = self._job.store.clone()  # type: ignore[attr-defined]
            while not store.check([_NOTICE]):
                if self._closed.wait(_POLL_SECONDS):
                    return
            notice = _Notice(**json.loads(store.get(_NOTICE)))
        except RuntimeError:  # the store's node is gone, which the watchdog will report
            return
        if notice.out_of_memory:
            suppress_errors()
        try:
            store.add(_ACKNOWLEDGED, 1)
            if notice.out_of_memory and self._job.rank == 0:
                print_error(f"error: {self._prepare_restart(notice)}")
            deadline = time.monotonic() + _ACKNOWLEDGE_SECONDS  # a rank that takes longer is dead
            while (missing := self._job.size - store.add(_ACKNOWLEDGED, 0)) and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS / 5)
            has_failed = missing or (self._steps is not None and not self._steps.rescue())
            if has_failed or self._job.rank == 0:
                store.set(_ENDED, "")
            while not store.check([_ENDED]):  # the first rank to exit ends the others
                time.sleep(_POLL_SECONDS / 5)
        except RuntimeError:  # rank 0 has ended, and the store with it
            pass
        finally:
            if notice.out_of_memory:
                self._exit_quietly()

    def _exit_quietly(self) -> NoReturn:
        """Cleans up and exits with no message, because rank 0 has printed one."""
        try:
            for cleanup in self._context.exit_cleanups:
                cleanup()
            self._reporter.close()
            self._reporter.display.__exit__(None, None, None)
        finally:
            exit_now(1)

    def _prepare_restart(self, notice: _Notice) -> str:
        """Records the smaller budget, and returns the message with what the restart will do."""
        message, record = str(notice.out_of_memory), self._context.budget_record
        if not notice.smaller:
            return message
        try:
            record.lower(notice.smaller)
        except OSError as error:
            return f"{message}\nA smaller budget could not be written to {record.path}: {error}"
        return f"{message}\nThe same command goes on with micro-batches of {notice.smaller} tokens."
