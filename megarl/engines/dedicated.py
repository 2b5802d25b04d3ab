"""An engine that has its devices to itself, under `rollout.ranks`. Nothing is offloaded."""

from collections.abc import Iterator
from contextlib import contextmanager

from megarl.distributed.ranks import Replicas
from megarl.engines.protocol import Deployment, WeightReceiver
from megarl.engines.restarts import Restarts
from megarl.resharding.transfer import ShardedWeights


class DedicatedEngine:
    """All generating ranks call its methods together, while no request runs and the trainers listen."""

    def __init__(
        self,
        deployment: Deployment,
        receiver: WeightReceiver,
        weights: ShardedWeights,
        ranks: Replicas,
        max_restarts: int,
    ) -> None:
        """The deployment has started, and `weights` are still the checkpoint's."""
        self._deployment, self._receiver, self._weights = deployment, receiver, weights
        self._restarts = Restarts(deployment, ranks, max_restarts)
        self.revision = 0  # of the actor's weights, as the trainers last told it
        self._sent: int | None = None  # the revision that the engine holds
        self._version = 0
        receiver.prove_sync(weights)

    @contextmanager
    def serving(self, version: int) -> Iterator[None]:
        """From here on, the engine has the actor's current weights."""
        self._version, self._restarts.count = version, 0
        if self._sent != self.revision:
            self._send()
        self.recover()
        yield

    def recover(self) -> None:
        """Lost replicas come back with the current weights."""
        while self._restarts.is_needed():
            self._deployment.start()
            self._send()

    def _send(self) -> None:
        self._receiver.load(self._weights, self._version)
        self._sent = self.revision
