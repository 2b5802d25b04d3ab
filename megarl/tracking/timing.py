"""Seconds spent in each phase of a step."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager


class Stopwatch:
    def __init__(self) -> None:
        self._seconds: dict[str, float] = defaultdict(float)

    @contextmanager
    def time(self, phase: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.add(phase, time.perf_counter() - started)

    def add(self, phase: str, seconds: float) -> None:
        self._seconds[phase] += seconds

    def seconds(self, phase: str) -> float:
        return self._seconds[phase]

    def take(self) -> dict[str, float]:
        """The totals since the last call, as metrics."""
        seconds, self._seconds = self._seconds, defaultdict(float)
        return {f"time/{phase}": value for phase, value in seconds.items()}
