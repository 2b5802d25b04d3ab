"""The trainer and the engine take turns on the same devices."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from megarl.compat.device_memory import return_to_driver
from megarl.config import RolloutConfig
from megarl.engines.protocol import Engine, Memory
from megarl.errors import RunError
from megarl.tracking.timing import Stopwatch
from megarl.workers.actor import Actor
from megarl.workers.offload import Offloadable

logger = logging.getLogger(__name__)


class HybridEngine:
    """Memory changes hands in one order, and the ranks meet on the host at each change.

    The actor's parameters and the engine's weights are on the device together only for the sync.
    The KV cache shares it with nothing of the trainer's.
    """

    def __init__(
        self,
        engine: Engine,
        config: RolloutConfig,
        actor: Actor,
        others: Sequence[Offloadable],
        clock: Stopwatch,
    ) -> None:
        self._engine, self._mesh, self._clock = engine, actor.mesh, clock
        self._takes_turns = config.offload
        self._weights = actor.weights(config.bucket_mb)
        self._parameters = [actor.parameter_memory]
        self._rest = [actor.optimizer.gradient_memory, actor.optimizer.state_memory, *others]
        self._version, self._restarts, self._max_restarts = 0, 0, config.max_restarts

    def start(self) -> None:
        """SGLang sizes its cache from the memory that is free, so it starts on an empty device."""
        self._offload([*self._rest, *self._parameters])
        self._engine.start()
        self._release(Memory.CACHE)
        self._restore(self._parameters)
        self._engine.prove_sync(self._weights)
        self._release(Memory.WEIGHTS)
        self._restore(self._rest)

    @contextmanager
    def serving(self) -> Iterator[None]:
        """Inside, the engine has the actor's current weights and no device collective may run."""
        with self._clock.time("sync"):
            self._offload(self._rest)
            self._resume(Memory.WEIGHTS)
            self._version += 1
            self._restarts = 0
            self._sync()
            self.recover()
        yield
        # Not in a `finally`: these steps wait for other ranks, which after an exception may never come.
        with self._clock.time("sync"):
            self._release(Memory.CACHE)
            self._release(Memory.WEIGHTS)
            self._restore([*self._parameters, *self._rest])

    def recover(self) -> None:
        """All ranks call this together while serving. Lost replicas come back with the current weights."""
        while reasons := list(filter(None, self._mesh.gather(self._engine.lost))):
            self._restarts += 1
            if self._restarts > self._max_restarts:
                raise RunError(f"giving up after rollout.max_restarts={self._max_restarts}: {reasons[0]}")
            if self._mesh.rank == 0:
                logger.warning(f"restarting {len(reasons)} of the replicas: {reasons[0]}")
            self._engine.start()
            self._release(Memory.CACHE)
            self._restore(self._parameters)
            self._sync()

    def _sync(self) -> None:
        self._engine.load(self._weights, self._version)
        self._offload(self._parameters)
        self._resume(Memory.CACHE)

    def _offload(self, parts: Sequence[Offloadable]) -> None:
        for part in parts if self._takes_turns else ():
            part.offload()
        return_to_driver(self._mesh.device)
        self._mesh.barrier()

    def _restore(self, parts: Sequence[Offloadable]) -> None:
        for part in parts:
            part.restore()

    def _release(self, memory: Memory) -> None:
        if self._takes_turns:
            self._engine.release(memory)
        self._mesh.barrier()

    def _resume(self, memory: Memory) -> None:
        if self._takes_turns:
            self._engine.resume(memory)
        self._mesh.barrier()
