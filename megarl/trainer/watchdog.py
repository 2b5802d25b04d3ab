"""Ends this rank when another is dead or frozen, since a collective might wait for it for ever."""

import os
import re
import threading
import time
from collections.abc import Callable

import psutil

from megarl.config.run import RunConfig
from megarl.distributed.ranks import Job
from megarl.errors import RunError
from megarl.rollout.store import STORE_PREFIX

_LOST_CONTACT = re.compile(r"Connection (closed|reset)|Broken pipe")


class Watchdog:
    """Watches the ranks' processes on this node, the next rank's heartbeat, and the duration of a step."""

    def __init__(self, job: Job, config: RunConfig, abort: Callable[[str], None]) -> None:
        self._job, self._timeout, self._abort = job, config.heartbeat_timeout, abort
        self._step_hours = config.max_step_hours
        self._neighbours = {
            rank: pid
            for rank, pid in enumerate(job.gather(os.getpid()))
            if job.nodes[rank] == job.nodes[job.rank] and _alive(pid)
        }
        self._closed = threading.Event()
        self._last_heartbeat = self._last_progress = time.monotonic()

    def note_progress(self) -> None:
        self._last_progress = time.monotonic()

    def __enter__(self) -> "Watchdog":
        if self._job.size > 1:
            # Two threads, because a call to a store on a lost node blocks.
            for work in (self._exchange_heartbeats, self._watch):
                threading.Thread(target=work, daemon=True).start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._closed.set()
        if not self.has_lost_a_rank(error):
            return
        time.sleep(0.5)  # a process closes its sockets and pipes before it counts as dead
        if dead := self._dead_neighbour():
            raise RunError(dead) from error
        if isinstance(error, RuntimeError):
            raise RunError("lost contact with another node, whose output has the first failure") from error

    def has_lost_a_rank(self, error: BaseException | None) -> bool:
        """Whether `error` looks like the loss of another rank. Rank 0's death removes the sample store."""
        if isinstance(error, RuntimeError):
            return self._job.size > 1 and bool(_LOST_CONTACT.search(str(error)))
        return isinstance(error, FileNotFoundError) and STORE_PREFIX in str(error)

    def _exchange_heartbeats(self) -> None:
        rank, last = self._job.rank, 0
        try:
            store = self._job.store.clone()  # type: ignore[attr-defined]
            while not self._closed.wait(self._timeout / 20):
                store.add(f"heartbeat/{rank}", 1)
                if (count := store.add(f"heartbeat/{(rank + 1) % self._job.size}", 0)) != last:
                    last, self._last_heartbeat = count, time.monotonic()
        except RuntimeError:
            pass  # the store's node is gone, which `_watch` sees as a missing heartbeat

    def _watch(self) -> None:
        checked = time.monotonic()
        while not self._closed.wait(1):
            before, checked = checked, time.monotonic()
            if checked - before > self._timeout / 4:  # the whole job was suspended
                self._last_heartbeat = self._last_progress = checked
            problem = self._dead_neighbour()
            if checked - self._last_heartbeat > self._timeout:
                silent = (self._job.rank + 1) % self._job.size
                problem = f"rank {silent} has been silent for {self._timeout:g} s (run.heartbeat_timeout)"
            if checked - self._last_progress > 3600 * self._step_hours:  # heartbeats miss a hung device
                problem = f"no step has begun for {self._step_hours:g} h (run.max_step_hours)"
            if problem and not self._closed.is_set():
                self._abort(problem)

    def _dead_neighbour(self) -> str | None:
        for rank, pid in self._neighbours.items():
            if not _alive(pid):
                return f"rank {rank} (process {pid}) was killed; the usual cause is a lack of host memory"
        return None


def _alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
