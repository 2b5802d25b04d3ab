"""SIMULATED: the real scheduler on 32 to 1,024 GPUs whose costs are assumed.

Only the scheduler's own time is measured, on this machine. Each GPU that generates is one replica, whose
cache and costs are in `simulated_replica.py`.
"""

import argparse
import functools
import itertools
import math
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from megarl.generation.cache_use import CacheUse
from megarl.generation.collector import NOTABLE_SHARE, ROUND_SECONDS
from megarl.generation.scheduler import EngineCapacity, Progress, Scheduler, StepDemand
from tools.benchmarks.simulated_replica import (
    CACHE_TOKENS,
    MAX_NEW_TOKENS,
    PROMPT_TOKENS,
    Reply,
    SimulatedReplica,
    least_seconds,
)

TRAINED_TOKENS_PER_SECOND = 8_000  # on one GPU
SYNC_SECONDS = 3.0
CONCURRENCY = 1024  # the default of `rollout.max_concurrency` on SGLang
GROUP_SIZE = 8
MEDIAN_TOKENS = 2_000  # log-normal, by a factor of e between prompts and e^0.3 within


@dataclass(frozen=True)
class Job:
    gpus: int
    groups_per_gpu: int  # in a step
    staleness: int
    generating: int  # with none, all GPUs both generate and train
    steps: int

    @property
    def replicas(self) -> int:
        return self.generating or self.gpus


@functools.cache
def lengths_of(position: int) -> list[int]:
    draw = np.random.default_rng(position)
    lengths = MEDIAN_TOKENS * np.exp(draw.normal() + 0.3 * draw.normal(size=GROUP_SIZE))
    return [min(math.ceil(length), MAX_NEW_TOKENS) for length in lengths.tolist()]


class _Meters:
    """What the leaders' `CacheMeter`s would report: they see a request only as it is sent and returns."""

    def __init__(self, replicas: int) -> None:
        self._use, self._seconds = CacheUse(), 0.0
        self._sent_at: dict[Reply, float] = {}
        # By replica: sums over its requests, and the tokens that its leader last reported.
        self._requests, self._inputs, self._times, self._reported = np.zeros((4, replicas))

    def note_sent(self, replica: int, replies: list[Reply]) -> None:
        self._sent_at |= dict.fromkeys(replies, self._seconds)
        self._requests[replica] += len(replies)
        self._inputs[replica] += sum(map(self._charge, replies))
        self._times[replica] += len(replies) * self._seconds

    def note_returned(self, replica: int, replies: list[Reply]) -> None:
        for reply in replies:
            self._requests[replica] -= 1
            self._inputs[replica] -= (charge := self._charge(reply))
            self._times[replica] -= self._sent_at.pop(reply)
            self._use += CacheUse.of_request(charge, reply.sampled - reply.sent_with)

    def take(self, seconds: float, tokens_per_second: float) -> tuple[CacheUse, dict[int, int]]:
        """There are no tools, so an open episode always has one request."""
        self._seconds, spent = self._seconds + seconds, seconds * len(self._sent_at)
        use, self._use = self._use + CacheUse(request_seconds=spent, episode_seconds=spent), CacheUse()
        held = self._inputs + tokens_per_second * (self._requests * self._seconds - self._times)
        changed = np.flatnonzero(abs(held - self._reported) > NOTABLE_SHARE * CACHE_TOKENS)
        self._reported[changed] = held[changed]
        return use, {replica: round(held[replica]) for replica in changed.tolist()}

    @staticmethod
    def _charge(reply: Reply) -> float:
        return PROMPT_TOKENS / GROUP_SIZE + reply.sent_with


class Cluster:
    def __init__(self, job: Job) -> None:
        self._job = job
        demand = StepDemand(job.groups_per_gpu * job.gpus, job.staleness, job.steps)
        self._scheduler = Scheduler(demand, EngineCapacity(job.replicas, GROUP_SIZE, CONCURRENCY))
        self._scheduler.cache_tokens = CACHE_TOKENS
        self._meters = _Meters(job.replicas)
        self._replicas = [SimulatedReplica() for _ in range(job.replicas)]
        self._next_events = np.full(job.replicas, np.inf)
        self._unfinished: Counter[int] = Counter()
        self._interrupted: list[list[Reply]] = []  # by replica
        self.seconds = self._useful_seconds = self._own_seconds = 0.0
        self._rounds = self._trained_tokens = 0

    def run(self) -> "Cluster":
        for step in range(1, self._job.steps + 1):
            self._step(step)
        return self

    @property
    def utilisation(self) -> float:
        """The GPU time that the trained tokens would take with full caches, over that which has passed."""
        return self._useful_seconds / (self.seconds * self._job.gpus)

    @property
    def recomputed(self) -> float:
        """The share of sampled tokens that were computed again."""
        return sum(replica.recomputed for replica in self._replicas) / self._trained_tokens

    @property
    def scheduler_share(self) -> float:
        """The scheduler's share of the time of a round in which something happens."""
        return self._own_seconds / (self._rounds * ROUND_SECONDS)

    def _step(self, step: int) -> None:
        self.seconds += SYNC_SECONDS
        for replica, replies in enumerate(self._interrupted):
            self._send(replica, replies)
        self._scheduler.begin(step)
        while not self._is_ready():
            self._round(math.inf)
        with self._timed():
            taken = self._scheduler.take()
        groups = list(map(lengths_of, taken))
        sampled = sum(map(sum, groups))
        training = (sampled + PROMPT_TOKENS * len(groups)) / TRAINED_TOKENS_PER_SECOND
        self._trained_tokens += sampled
        self._useful_seconds += training + sum(map(least_seconds, groups))
        trained_at = self.seconds + training / (self._job.gpus - self._job.generating)
        while self._job.generating and self.seconds < trained_at:
            self._round(trained_at)
        self._interrupted = [replica.interrupt(self.seconds) for replica in self._replicas]
        for replica, replies in enumerate(self._interrupted):
            self._meters.note_returned(replica, replies)
        self.seconds = max(self.seconds, trained_at)

    def _is_ready(self) -> bool:
        with self._timed():
            return bool(self._scheduler.is_ready())

    def _round(self, deadline: float) -> None:
        """Rounds in which nothing would happen are skipped."""
        self._rounds += 1
        with self._timed():
            admitted = self._scheduler.admit()
        starting: dict[int, list[Reply]] = {}
        for position, replica in admitted.items():
            starting.setdefault(replica, []).extend(self._draw_group(position))
        for replica, replies in starting.items():
            self._send(replica, replies)
        wait = min(self._next_events.min(), deadline) - self.seconds
        seconds = max(1, math.ceil(wait / ROUND_SECONDS)) * ROUND_SECONDS
        self.seconds += seconds
        ended: Counter[int] = Counter()
        finished = {}
        for replica in np.flatnonzero(self._next_events <= self.seconds).tolist():
            server = self._replicas[replica]
            while server.next_event <= self.seconds:
                replies = server.run_event()
                self._meters.note_returned(replica, replies)
                for reply in replies:
                    ended[replica] += 1
                    self._unfinished[reply.group] -= 1
                    if not self._unfinished[reply.group]:
                        finished[reply.group] = True
            self._next_events[replica] = server.next_event
        measured = self._meters.take(seconds, self._scheduler.forecast.tokens_per_second)
        with self._timed():
            self._scheduler.note(Progress(ended, finished, *measured))

    def _draw_group(self, position: int) -> list[Reply]:
        self._unfinished[position] = GROUP_SIZE
        return [Reply(position, length) for length in lengths_of(position)]

    def _send(self, replica: int, replies: list[Reply]) -> None:
        self._replicas[replica].send(replies, self.seconds)
        self._meters.note_sent(replica, replies)
        self._next_events[replica] = self._replicas[replica].next_event

    @contextmanager
    def _timed(self) -> Iterator[None]:
        began = time.process_time()
        yield
        self._own_seconds += time.process_time() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpus", type=int, nargs="+", default=[32, 128], help="1024 takes an hour")
    parser.add_argument(
        "--groups", type=int, nargs="+", default=[2, 16], help="a GPU and step; qwen3.5_9b.yaml has 16"
    )
    parser.add_argument("--staleness", type=int, default=4)
    parser.add_argument("--steps", type=int, default=20, help="with staleness; a quarter as many without")
    options = parser.parse_args()
    print("Simulated, with assumed costs.")
    print(
        "| GPUs | Groups a GPU | Staleness | `rollout.ranks` | Seconds a step | Utilisation "
        "| Tokens computed again | Scheduler's share |"
    )
    for gpus, groups in itertools.product(options.gpus, options.groups):
        for job in (
            Job(gpus, groups, 0, 0, math.ceil(options.steps / 4)),
            Job(gpus, groups, options.staleness, 0, options.steps),
            Job(gpus, groups, options.staleness, gpus * 3 // 4, options.steps),
        ):
            result = Cluster(job).run()
            print(
                f"| {gpus:,} | {groups} | {job.staleness} | {job.generating} "
                f"| {result.seconds / job.steps:.0f} | {result.utilisation:.0%} "
                f"| {result.recomputed:.0%} | {result.scheduler_share:.1%} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
