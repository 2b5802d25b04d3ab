"""Grades in a pool of processes, so that no reward can stall, crash or slow the trainer."""

import asyncio
import os
import threading
from concurrent.futures import ThreadPoolExecutor

from megarl.config import RewardConfig
from megarl.errors import UserError
from megarl.failures import FailureLog
from megarl.rewards.signatures import Attempt, Grade
from megarl.rewards.worker import GradingFailed, Worker
from megarl.samples import Dropped, Unusable


class Grader:
    """Any thread may use it. Making one checks that the rewards load."""

    def __init__(self, config: RewardConfig, max_new_tokens: int) -> None:
        self._config, self._max_new_tokens = config, max_new_tokens
        self._lock = threading.Lock()
        self._workers: set[Worker] = set()
        self._idle: list[Worker] = []
        self._closed = False
        self._failures = FailureLog("reward.fn")
        try:
            self._idle.append(self._hire())
        except BaseException as error:
            self._kill_all()
            if isinstance(error, GradingFailed):
                raise UserError(f"reward.fn could not be loaded: {error}") from error
            raise
        cores = (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        self._threads = ThreadPoolExecutor(
            config.workers or (32 if self._any_async else min(max(cores, 2), 8))
        )

    async def grade(self, attempt: Attempt) -> Grade:
        """Raises `Unusable` where there is no score."""
        return await asyncio.get_running_loop().run_in_executor(self._threads, self._grade, attempt)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._kill_all()

    def _grade(self, attempt: Attempt) -> Grade:
        worker = None
        try:
            worker = self._take() or self._hire()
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

    def _take(self) -> Worker | None:
        with self._lock:
            while self._idle:
                if (worker := self._idle.pop()).alive:
                    return worker
                self._workers.discard(worker)
        return None

    def _hire(self) -> Worker:
        with self._lock:
            if self._closed:
                raise GradingFailed("the run is ending")
            self._workers.add(worker := Worker())
        self._any_async = worker.load(self._config, self._max_new_tokens)
        return worker

    def _kill_all(self) -> None:
        with self._lock:
            self._closed = True
            for worker in self._workers:
                worker.kill()
