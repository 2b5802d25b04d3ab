"""Counts the restarts of lost replicas, which may not go on for ever."""

import logging
import operator

from megarl.distributed.groups import HostGroup
from megarl.engines.protocol import Deployment
from megarl.errors import EngineDown, Interrupted
from megarl.processes import stop_signals

logger = logging.getLogger(__name__)


class Restarts:
    def __init__(self, deployment: Deployment, ranks: HostGroup, limit: int) -> None:
        self._deployment, self._ranks, self._limit = deployment, ranks, limit
        self.count = 0

    def is_needed(self) -> bool:
        """All ranks call this together. If a replica is lost, it counts the restart that must follow."""
        own = self._deployment.lost
        reasons = self._ranks.reduce([own] if own else None, operator.add)
        if not reasons:
            return False
        if self._ranks.reduce(stop_signals.was_signalled(), operator.or_):  # a restart would outlast the job
            raise Interrupted
        self.count += 1
        if self.count > self._limit:
            raise EngineDown(f"giving up after rollout.max_restarts={self._limit}: {reasons[0]}")
        if self._ranks.rank == 0:
            logger.warning(f"restarting {len(reasons)} of the replicas: {reasons[0]}")
        return True
