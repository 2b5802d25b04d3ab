"""Grades in a pool of processes, so that no reward can stall, crash or slow the trainer."""

import os
import threading
from functools import partial

from megarl.concurrency import DaemonThreads
from megarl.errors import UserError
from megarl.failures import FailureLog
from megarl.rewards.config import RewardConfig
from megarl.rewards.signatures import Attempt, Grade
from megarl.rewards.worker import GradingFailed, GradingProcess
from megarl.samples import Dropped, Unusable


class Grader:
    """Any thread may use it. Making one checks that the rewards load."""

    def __init__(self, config: RewardConfig, max_new_tokens: int) -> None:
        self._config, self._max_new_tokens = config, max_new_tokens
        self._lock = threading.Lock()
        self._workers: set[GradingProcess] = set()
        self._idle: list[GradingProcess] = []
        self._closed = False
        self._failures = FailureLog("reward.fn")
        try:
            self._idle.append(self._start_worker())
        except BaseException as error:
            self._kill_all()
            if isinstance(error, GradingFailed):
                raise UserError(f"reward.fn could not be loaded: {error}") from error
            raise
        cores = (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        usual = 32 if self._any_async else min(max(cores, 2), 8)
        self._threads = DaemonThreads(config.workers or usual)

    async def grade(self, attempt: Attempt) -> Grade:
        """Raises `Unusable` where there is no score."""
        return await self._threads.call(partial(self._grade, attempt))

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        self._kill_all()

    def _grade(self, attempt: Attempt) -> Grade:
        worker = None
        try:
            worker = self._idle_worker() or self._start_worker()
            grade = worker.grade(attempt, self._config.timeout)
        except GradingFailed as failure:
            if not self._closed:
                self._failures.failed(repr(attempt.messages), str(failure))
            raise Unusable(Dropped.TIMEOUT if failure.timed_out else Dropped.REWARD_ERROR) from failure
        finally:
            if worker:
                with self._lock:
                    self._idle.append(worker)
        self._failures.worked()
        if grade.score is None:
            raise Unusable(Dropped.UNSCORABLE)
        return grade

    def _idle_worker(self) -> GradingProcess | None:
        with self._lock:
            while self._idle:
                if (worker := self._idle.pop()).alive:
                    return worker
                self._workers.discard(worker)
        return None

    def _start_worker(self) -> GradingProcess:
        with self._lock:
            if self._closed:
                raise GradingFailed("the run is ending")
            self._workers.add(worker := GradingProcess())
        self._any_async = worker.load(self._config, self._max_new_tokens)
        return worker

    def _kill_all(self) -> None:
        with self._lock:
            self._closed = True
            for worker in self._workers:
                worker.kill()
