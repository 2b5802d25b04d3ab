"""Hundreds of ranks as threads of one process, with the bytes that each sends and receives counted."""

import pickle
import queue
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

from megarl.distributed.groups import HostGroup


class SimulatedRank(HostGroup):
    """It has no process group, so a collective that is not made of these messages fails."""

    def __init__(self, rank, size, inboxes):
        self.rank, self.size, self._inboxes = rank, size, inboxes
        self.bytes, self.phase = defaultdict(int), None

    def _send(self, value, member):
        message = pickle.dumps(value)
        self.bytes[self.phase] += len(message)
        self._inboxes[member].setdefault(self.rank, queue.SimpleQueue()).put(message)

    def _receive(self, member):
        message = self._inboxes[self.rank].setdefault(member, queue.SimpleQueue()).get(timeout=60)
        self.bytes[self.phase] += len(message)
        return pickle.loads(message)


def simulate(size, program):
    """Returns each rank's result, and for each phase the bytes through its busiest rank."""
    inboxes = [{} for _ in range(size)]
    ranks = [SimulatedRank(rank, size, inboxes) for rank in range(size)]
    with ThreadPoolExecutor(size) as threads:
        results = list(threads.map(program, ranks))
    return results, {phase: max(rank.bytes[phase] for rank in ranks) for phase in ranks[0].bytes}
