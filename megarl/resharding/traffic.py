"""The bytes that each rank sends and receives in a resharding, and the time that links would need."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from megarl.resharding.flows import Flows

# Bytes a second for one GPU, in each direction: a 400 Gb/s network port, and NVLink.
BETWEEN_NODES, WITHIN_NODE = 45e9, 300e9


@dataclass(frozen=True)
class Traffic:
    """Bytes, as [rounds, direct or relayed, ranks, within a node or between nodes]."""

    sent: NDArray[np.float64]
    received: NDArray[np.float64]

    @classmethod
    def of(cls, flows: Flows) -> "Traffic":
        shape = (flows.rounds, 2, len(flows.nodes), 2)
        sent, received = np.zeros(shape), np.zeros(shape)
        for each in flows.by_replica():
            moved = (flows.nbytes * (each.sender != each.receiver)).astype(float)
            is_far = flows.nodes[each.sender] != flows.nodes[each.receiver]
            for total, rank in ((sent, each.sender), (received, each.receiver)):
                places = np.ravel_multi_index((each.round, each.is_relayed, rank, is_far), shape)
                np.add.at(total.reshape(-1), places, moved)
        return cls(sent, received)

    def busiest(self, cost: tuple[float, float] = (1, 1)) -> NDArray[np.float64]:
        """[rounds, direct or relayed] The most that any rank sends or receives, at these costs of a byte."""
        return np.maximum(self.sent @ cost, self.received @ cost).max(2)

    @property
    def wire_seconds(self) -> float:
        """Simulated: each phase of each round waits for its busiest link. Latency and copies are left out."""
        return float(self.busiest((1 / WITHIN_NODE, 1 / BETWEEN_NODES)).sum())
