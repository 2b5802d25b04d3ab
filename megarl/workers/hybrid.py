"""The trainer and the engine take turns on the same devices."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from megarl.compat.device_memory import return_to_driver
from megarl.engines.config import EngineConfig
from megarl.engines.protocol import Deployment, Memory, WeightReceiver
from megarl.engines.restarts import Restarts
from megarl.tracking.timing import Stopwatch
from megarl.workers.actor import Actor
from megarl.workers.model import ShardedModel
from megarl.workers.offload import Offloadable


class HybridEngine:
    """Hands the devices from the trainer to the engine and back. All ranks call its methods together.

    - Memory changes hands in one order, and the ranks meet on the host at each change.
    - The engine's weights share the device only with the actor's parameters, and the KV cache with neither
      those nor anything else of the trainer's.
    - Weights are sent only if they have changed, or if the engine has given them up.
    - After `serving`, the engine keeps its weights until `give_back`. A model calls that before a pass.
    """

    def __init__(
        self,
        deployment: Deployment,
        receiver: WeightReceiver,
        config: EngineConfig,
        actor: Actor,
        others: Sequence[ShardedModel],
        clock: Stopwatch,
    ) -> None:
        self._deployment, self._receiver, self._config = deployment, receiver, config
        self._job, self._actor, self._clock = actor.mesh.job, actor, clock
        self._weights = actor.weights(config.bucket_mb)
        self._parameters = [actor.parameter_memory]
        self._rest = [memory for memory in actor.memories if memory is not actor.parameter_memory]
        self._rest += [memory for model in others for memory in model.memories]
        for model in (actor, *others):
            model.claim_device = self.give_back
        self._lent = False  # the engine's weights are on the device, in the place of `_rest`
        self._sent: int | None = None  # the revision of the actor's weights that the engine holds
        self._version = 0
        self._restarts = Restarts(deployment, self._job, config.max_restarts)

    def start(self) -> None:
        """SGLang sizes its cache from the memory that is free, so it starts on an empty device."""
        self._offload([*self._rest, *self._parameters])
        self._deployment.start()
        self._release(Memory.CACHE)
        self._restore(self._parameters)
        self._receiver.prove_sync(self._weights)
        self._release(Memory.WEIGHTS)
        self._restore(self._rest)

    @contextmanager
    def serving(self, version: int) -> Iterator[None]:
        """Inside, the engine has the actor's current weights and no device collective may run."""
        self._version, self._restarts.count = version, 0
        with self._clock.time("sync"):
            if not self._lent:
                self._offload(self._rest)
                self._resume(Memory.WEIGHTS)
                self._lent = True
            if self._sent != self._actor.revision:
                self._send()
            self._make_room_for_cache()
            self.recover()
        yield
        # Not in a `finally`: these steps wait for other ranks, which after an exception may never come.
        with self._clock.time("sync"):
            self._release(Memory.CACHE)
            self._restore(self._parameters)

    def give_back(self) -> None:
        """Brings all of the trainer back to the device."""
        if not self._lent:
            return
        with self._clock.time("sync"):
            self._release(Memory.WEIGHTS)
            self._restore(self._rest)
        self._lent = False
        if self._config.offload:
            self._sent = None

    def recover(self) -> None:
        """While serving, lost replicas come back with the current weights."""
        while self._restarts.is_needed():
            self._deployment.start()
            self._release(Memory.CACHE)
            self._restore(self._parameters)
            self._send()
            self._make_room_for_cache()

    def _send(self) -> None:
        self._receiver.load(self._weights, self._version)
        self._sent = self._actor.revision

    def _make_room_for_cache(self) -> None:
        self._offload(self._parameters)
        self._resume(Memory.CACHE)

    def _offload(self, parts: Sequence[Offloadable]) -> None:
        if self._config.offload:
            for part in parts:
                part.offload()
        return_to_driver(self._job.device)
        self._job.barrier()

    def _restore(self, parts: Sequence[Offloadable]) -> None:
        for part in parts:
            part.restore()

    def _release(self, memory: Memory) -> None:
        if self._config.offload:
            self._deployment.release(memory)
        self._job.barrier()

    def _resume(self, memory: Memory) -> None:
        if self._config.offload:
            self._deployment.resume(memory)
        self._job.barrier()
