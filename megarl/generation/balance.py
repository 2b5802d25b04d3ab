"""With `rollout.ranks`: how long each side idles, and whether another split of the ranks would be faster."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from megarl.config import Config
from megarl.distributed.layout import Layout
from megarl.distributed.ranks import Job
from megarl.models.architecture import Architecture
from megarl.models.layouts import training_problem

logger = logging.getLogger(__name__)

_STEPS_TO_JUDGE = 5
_WORTH_SAYING = 1.2  # times the speed
_IDLE = 0.4  # a share of the time


@dataclass(frozen=True)
class Load:
    """Seconds, summed over some steps."""

    whole: float = 0.0
    training: float = 0.0  # in which the trainers did not wait for a rollout
    generating: float = 0.0  # in which the average replica had a request

    def __add__(self, other: "Load") -> "Load":
        return Load(
            self.whole + other.whole, self.training + other.training, self.generating + other.generating
        )

    @property
    def trainer_idle(self) -> float:
        return 1 - self.training / self.whole

    @property
    def generator_idle(self) -> float:
        return max(0.0, 1 - self.generating / self.whole)


class Balance:
    """It measures from the end of one rollout to the end of the next."""

    def __init__(self, config: Config, model: Architecture, job: Job) -> None:
        self._config, self._model, self._job = config, model, job
        self._since: float | None = None
        self._steps, self._total, self._has_advised = 0, Load(), False

    @contextmanager
    def leaving_out(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        if self._since is not None:
            self._since += time.perf_counter() - began

    def observe(self, step: int, waited: float, generating: float) -> dict[str, float]:
        """At the end of a rollout, for which the trainers have `waited`. Returns the idle shares."""
        now = time.perf_counter()
        whole = waited if self._since is None else now - self._since
        self._since, load = now, Load(whole, whole - waited, generating)
        self._steps += 1
        staleness = self._config.rollout.max_staleness
        # A run's first steps fill the queue of groups, and its last ones empty it.
        if self._steps > staleness + 1 and step <= self._config.train.steps - staleness:
            self._total += load
            if (self._steps - staleness - 1) % _STEPS_TO_JUDGE == 0:
                self._judge()
        return {"speed/trainer_idle": load.trainer_idle, "speed/generator_idle": load.generator_idle}

    def _judge(self) -> None:
        load, self._total = self._total, Load()
        if self._job.rank > 0 or self._has_advised:
            return
        if advice := advise(load, self._config, self._model, self._job.size):
            self._has_advised = True
            logger.info(
                f"In the last {_STEPS_TO_JUDGE} steps, the trainers idled for {load.trainer_idle:.0%} "
                f"of the time and the generating ranks for {load.generator_idle:.0%}. {advice}"
            )


def advise(load: Load, config: Config, model: Architecture, world: int) -> str | None:
    """It takes each side's time to fall in proportion to its ranks, which is optimistic."""
    rollout = config.rollout
    if not rollout.max_staleness:
        return "The two sides take turns; rollout.max_staleness=1 would let them overlap."
    if min(load.trainer_idle, load.generator_idle) > _IDLE:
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
    if (gain := seconds_with(rollout.ranks) / seconds_with(best)) >= _WORTH_SAYING:
        return (
            f"rollout.ranks={best} may be up to {gain:.1f} times as fast, if the trainers' memory allows it."
        )
    if max(load.trainer_idle, load.generator_idle) > _IDLE:
        return (
            "No other split fits the layout better; with rollout.ranks=0, no rank waits for the other side."
        )
    return None
