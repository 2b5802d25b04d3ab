import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager


class Stopwatch:
    """Accumulates the seconds spent in each phase of a step."""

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
        """Returns the totals as `time/` metrics, and resets them."""
        seconds, self._seconds = self._seconds, defaultdict(float)
        return {f"time/{phase}": value for phase, value in seconds.items()}
