"""Measures how long trainers and dedicated generating ranks idle, and suggests a better `rollout.ranks`."""

import logging
import operator
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass

from megarl.config import Config
from megarl.distributed.layout import Layout
from megarl.distributed.ranks import Job
from megarl.models.architecture import Architecture
from megarl.models.layouts import training_problem

logger = logging.getLogger(__name__)

_WINDOW_STEPS = 5
_MIN_SPEEDUP = 1.2  # for which another split is suggested
_HIGH_IDLE_SHARE = 0.4


@dataclass(frozen=True)
class BusyTime:
    """The seconds for which each side was busy, summed over some steps."""

    elapsed: float = 0.0
    training: float = 0.0  # in which the trainers did not wait for a rollout
    generating: float = 0.0  # in which the average replica had a request

    def __add__(self, other: "BusyTime") -> "BusyTime":
        return BusyTime(*map(operator.add, astuple(self), astuple(other)))

    @property
    def trainer_idle(self) -> float:
        return 1 - self.training / self.elapsed

    @property
    def generator_idle(self) -> float:
        return max(0.0, 1 - self.generating / self.elapsed)


class BalanceMonitor:
    """Tracks each side's idle share, from the end of one rollout to the end of the next."""

    def __init__(self, config: Config, model: Architecture, job: Job) -> None:
        self._config, self._model, self._job = config, model, job
        self._interval_start: float | None = None
        self._steps, self._window, self._has_advised = 0, BusyTime(), False

    @contextmanager
    def excluded(self) -> Iterator[None]:
        """Leaves the block's time out of the measurement."""
        began = time.perf_counter()
        yield
        if self._interval_start is not None:
            self._interval_start += time.perf_counter() - began

    def observe(self, step: int, waited: float, generating: float) -> dict[str, float]:
        """Records a rollout for which the trainers `waited` that many seconds. Returns the idle shares."""
        now = time.perf_counter()
        elapsed = waited if self._interval_start is None else now - self._interval_start
        self._interval_start, load = now, BusyTime(elapsed, elapsed - waited, generating)
        self._steps += 1
        staleness = self._config.rollout.max_staleness
        # A run's first steps fill the queue of groups, and its last ones empty it.
        if self._steps > staleness + 1 and step <= self._config.train.steps - staleness:
            self._window += load
            if (self._steps - staleness - 1) % _WINDOW_STEPS == 0:
                self._log_advice()
        return {"speed/trainer_idle": load.trainer_idle, "speed/generator_idle": load.generator_idle}

    def _log_advice(self) -> None:
        load, self._window = self._window, BusyTime()
        if self._job.rank > 0 or self._has_advised:
            return
        if advice := advise(load, self._config, self._model, self._job.size):
            self._has_advised = True
            logger.info(
                f"In the last {_WINDOW_STEPS} steps, the trainers idled for {load.trainer_idle:.0%} "
                f"of the time and the generating ranks for {load.generator_idle:.0%}. {advice}"
            )


def advise(load: BusyTime, config: Config, model: Architecture, world: int) -> str | None:
    """Suggests a faster setting, assuming optimistically that each side speeds up linearly with its ranks."""
    rollout = config.rollout
    if not rollout.max_staleness:
        return "The two sides take turns; rollout.max_staleness=1 would let them overlap."
    if min(load.trainer_idle, load.generator_idle) > _HIGH_IDLE_SHARE:
        return (
            "Both wait for slow episodes; a larger rollout.max_staleness or rollout.max_concurrency may help."
        )

    def seconds_with(generating: int) -> float:
        training = load.training * (world - rollout.ranks) / (world - generating)
        return max(training, load.generating * rollout.ranks / generating)

    splits = [
        generating
        for generating in range(rollout.tp, world, rollout.tp)
        if not training_problem(model, Layout.of(config.parallel, world - generating))
    ]
    best = min(splits, key=seconds_with)
    if (gain := seconds_with(rollout.ranks) / seconds_with(best)) >= _MIN_SPEEDUP:
        return (
            f"rollout.ranks={best} may be up to {gain:.1f} times as fast, if the trainers' memory allows it."
        )
    if max(load.trainer_idle, load.generator_idle) > _HIGH_IDLE_SHARE:
        return (
            "No other split fits the layout better; with rollout.ranks=0, no rank waits for the other side."
        )
    return None
