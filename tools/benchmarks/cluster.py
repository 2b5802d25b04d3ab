"""SIMULATED: the real scheduler on 32 to 1,024 GPUs whose costs are assumed, not measured.

Only the scheduler's own time is measured, on this machine. Each GPU that generates is one replica.
"""

import argparse
import heapq
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from megarl.rollout.collector import ROUND_SECONDS
from megarl.rollout.scheduler import Demand, Progress, Scheduler, Supply

# Roughly a dense model of 8B parameters on an H100.
PASS_SECONDS, SECONDS_PER_SEQUENCE = 0.008, 0.00015  # of one decode pass
PREFILL_TOKENS_PER_SECOND, TRAINED_TOKENS_PER_SECOND = 25_000, 8_000  # on one GPU
SYNC_SECONDS = 3.0
CONCURRENCY = 128  # episodes whose cache fits on a GPU
GROUP_SIZE, GROUPS_PER_GPU, PROMPT_TOKENS = 8, 2, 500
MEDIAN_TOKENS, MOST_TOKENS = 2_000, 16_384  # log-normal, by a factor of e between prompts and e^0.3 within


class Cluster:
    def __init__(self, gpus: int, generating: int, staleness: int, steps: int) -> None:
        """With no `generating` GPUs, all do both."""
        self._gpus, self._overlaps, self._trainers = gpus, generating > 0, gpus - generating
        replicas = generating or gpus
        demand = Demand(GROUPS_PER_GPU * gpus, staleness, steps)
        self._scheduler = Scheduler(demand, Supply(replicas, GROUP_SIZE, CONCURRENCY))
        self._passes = np.zeros(replicas)  # that each replica has decoded
        self._prefilling = np.zeros(replicas)  # seconds that it still has to
        self._playing = np.zeros(replicas, int)
        self._next_end = np.full(replicas, np.inf)
        self._episodes: list[list[tuple[float, int, float]]] = [
            [] for _ in range(replicas)
        ]  # end, group, start
        self._unfinished: Counter[int] = Counter()
        self._tokens: dict[int, int] = {}  # sampled, by group
        self.seconds = self.useful_seconds = self.own_seconds = 0.0

    def step(self, step: int) -> None:
        self.seconds += SYNC_SECONDS
        for replica, episodes in enumerate(self._episodes):  # no cache crosses a version
            sampled = sum(self._passes[replica] - start for _, _, start in episodes)
            prompts = PROMPT_TOKENS * len({group for _, group, _ in episodes})
            self._prefilling[replica] = (sampled + prompts) / PREFILL_TOKENS_PER_SECOND
        self._scheduler.begin(step)
        while not self._is_ready():
            self._round()
        with self._timed():
            taken = self._scheduler.take()
        sampled = sum(self._tokens.pop(position) for position in taken)
        training = (sampled + PROMPT_TOKENS * len(taken)) / TRAINED_TOKENS_PER_SECOND
        self.useful_seconds += training + sampled * (PASS_SECONDS / CONCURRENCY + SECONDS_PER_SEQUENCE)
        self.useful_seconds += len(taken) * PROMPT_TOKENS / PREFILL_TOKENS_PER_SECOND
        trained_at = self.seconds + training / self._trainers
        while self._overlaps and self.seconds < trained_at:
            self._round()
        self.seconds = max(self.seconds, trained_at)

    @property
    def utilisation(self) -> float:
        """The GPU time that the trained tokens would take in full batches, over that which has passed."""
        return self.useful_seconds / (self.seconds * self._gpus)

    def _is_ready(self) -> bool:
        with self._timed():
            return self._scheduler.is_ready()

    def _round(self) -> None:
        with self._timed():
            admitted = self._scheduler.admit()
        for position, replica in admitted.items():
            self._start(position, replica)
        self.seconds += ROUND_SECONDS
        prefilled = np.minimum(self._prefilling, ROUND_SECONDS)
        self._prefilling -= prefilled
        self._passes += (ROUND_SECONDS - prefilled) / (PASS_SECONDS + SECONDS_PER_SEQUENCE * self._playing)
        ended: Counter[int] = Counter()
        finished = {}
        for replica in np.flatnonzero(self._next_end <= self._passes).tolist():
            episodes = self._episodes[replica]
            while episodes and episodes[0][0] <= self._passes[replica]:
                _, position, _ = heapq.heappop(episodes)
                ended[replica] += 1
                self._unfinished[position] -= 1
                if not self._unfinished[position]:
                    finished[position] = True
            self._note_episodes(replica)
        with self._timed():
            self._scheduler.note(Progress(ended, finished))

    def _start(self, position: int, replica: int) -> None:
        draw = np.random.default_rng(position)
        lengths = MEDIAN_TOKENS * np.exp(draw.normal() + 0.3 * draw.normal(size=GROUP_SIZE))
        lengths, now = np.ceil(lengths).clip(max=MOST_TOKENS), self._passes[replica]
        for length in lengths:
            heapq.heappush(self._episodes[replica], (now + length, position, now))
        self._tokens[position], self._unfinished[position] = int(lengths.sum()), GROUP_SIZE
        self._prefilling[replica] += PROMPT_TOKENS / PREFILL_TOKENS_PER_SECOND
        self._note_episodes(replica)

    def _note_episodes(self, replica: int) -> None:
        episodes = self._episodes[replica]
        self._playing[replica], self._next_end[replica] = (
            len(episodes),
            episodes[0][0] if episodes else np.inf,
        )

    @contextmanager
    def _timed(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.own_seconds += time.perf_counter() - began


def simulate(gpus: int, generating: int, staleness: int, steps: int) -> Cluster:
    cluster = Cluster(gpus, generating, staleness, steps)
    for step in range(1, steps + 1):
        cluster.step(step)
    return cluster


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpus", type=int, nargs="+", default=[32, 128, 1024])
    parser.add_argument("--staleness", type=int, default=4)
    parser.add_argument("--steps", type=int, default=30)
    options = parser.parse_args()
    print("Simulated, with assumed costs.")
    print(
        "| GPUs | Staleness | `rollout.ranks` | Seconds a step | Speed-up | Utilisation | Scheduler's share |"
    )
    for gpus in options.gpus:
        ways = [(0, 0), (0, options.staleness), (gpus * 3 // 4, options.staleness)]
        clusters = [simulate(gpus, generating, staleness, options.steps) for generating, staleness in ways]
        for (generating, staleness), each in zip(ways, clusters, strict=True):
            print(
                f"| {gpus:,} | {staleness} | {generating} | {each.seconds / options.steps:.0f} "
                f"| {clusters[0].seconds / each.seconds:.2f} | {each.utilisation:.0%} "
                f"| {each.own_seconds / each.seconds:.2%} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
