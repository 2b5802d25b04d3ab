"""Saves the finished steps when a rank fails, however the other ranks are occupied.

Their main threads may be inside a collective that will never finish. So the failed rank leaves a notice in
the job's store, and a thread of every rank acts on it. After a lack of memory, rank 0 also records a smaller
budget and prints the one message, and all ranks exit. After any other failure, the failed rank goes on to
report it.
"""

import contextlib
import dataclasses
import json
import threading
import time
from collections.abc import Callable
from typing import NoReturn

from megarl.distributed.ranks import Job
from megarl.errors import OutOfMemory, is_full_disk, is_out_of_memory
from megarl.trainer.launch import first_to_fail, keep_quiet, say
from megarl.trainer.out_of_memory import BudgetRecord, outside_a_pass
from megarl.trainer.steps import Steps
from megarl.trainer.watchdog import Watchdog

# Keys in the job's store: what has happened, how many ranks know of it, and that all may exit.
_NOTICE, _HEARD, _ENDED = "shutdown/notice", "shutdown/heard", "shutdown/ended"
_POLL_SECONDS = 0.5
_HEARING_SECONDS = 10


@dataclasses.dataclass(frozen=True)
class _Notice:
    out_of_memory: str | None = None  # the message
    smaller: int | None = None  # the budget for the restart


class Shutdown:
    """Tells all ranks of one rank's failure, and has the trainers save their finished steps."""

    def __init__(
        self,
        watchdog: Watchdog,
        job: Job,
        record: BudgetRecord,
        steps: Steps | None,
        leave: Callable[[], NoReturn],
    ) -> None:
        """`steps` is None on a rank that only generates. `leave` ends the process from any thread."""
        self._job, self._record, self._steps, self._leave = job, record, steps, leave
        self._watchdog, self._closed = watchdog, threading.Event()
        self._listener = threading.Thread(target=self._listen, daemon=True)

    def __enter__(self) -> "Shutdown":
        if self._job.size > 1:
            self._listener.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """An error that follows another rank's notice, such as a time-out, must not cut the rescue short."""
        if isinstance(error, Exception) and self._listener.is_alive():
            with contextlib.suppress(RuntimeError):  # the store's node is gone
                if self._job.store.check([_NOTICE]):
                    self._listener.join()
        self._closed.set()

    def after_failure(self, error: BaseException) -> None:
        """On a rank that has failed. It returns when the finished steps are saved, or cannot be."""
        if isinstance(error, OutOfMemory) or is_out_of_memory(error):
            self._end_for_memory(error)
        first_to_fail()  # decided now, because cleaning up can make other ranks fail too
        can_save = isinstance(error, Exception) and not (
            is_full_disk(error) or self._watchdog.has_lost_a_rank(error)
        )
        if can_save and (self._steps is None or self._steps.is_unsaved):
            self._announce(_Notice())

    def _end_for_memory(self, error: BaseException) -> NoReturn:
        """On the rank that has run out. In a job of one rank it raises, and else the process exits."""
        failure = error if isinstance(error, OutOfMemory) else outside_a_pass(error, self._job.rank)
        notice = _Notice(str(failure), failure.smaller if self._steps and self._steps.started else None)
        message = self._prepare_restart(notice) if self._job.size == 1 else str(failure)
        self._announce(notice)
        raise OutOfMemory(message, notice.smaller) from None

    def _announce(self, notice: _Notice) -> None:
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
            keep_quiet()
        try:
            store.add(_HEARD, 1)
            if notice.out_of_memory and self._job.rank == 0:
                say(f"error: {self._prepare_restart(notice)}")
            deadline = time.monotonic() + _HEARING_SECONDS  # a rank that has not heard by then is gone
            while not (all_heard := store.add(_HEARD, 0) == self._job.size) and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS / 5)
            has_failed = not all_heard or (self._steps is not None and not self._steps.rescue())
            if has_failed or self._job.rank == 0:
                store.set(_ENDED, "")
            while not store.check([_ENDED]):  # the first rank to exit ends the others
                time.sleep(_POLL_SECONDS / 5)
        except RuntimeError:  # rank 0 has ended, and the store with it
            pass
        finally:
            if notice.out_of_memory:
                self._leave()

    def _prepare_restart(self, notice: _Notice) -> str:
        """Returns the message, with what the restart will do."""
        message = str(notice.out_of_memory)
        if not notice.smaller:
            return message
        try:
            self._record.lower(notice.smaller)
        except OSError as error:
            return f"{message}\nA smaller budget could not be written to {self._record.path}: {error}"
        return f"{message}\nThe same command goes on with micro-batches of {notice.smaller} tokens."
