"""Keeps an engine supplied with the current weights and with device memory, and restarts lost replicas."""

import logging
import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from megarl.compat.device_memory import return_to_driver
from megarl.config.engine import EngineConfig
from megarl.distributed.groups import HostGroup
from megarl.engines.protocol import Engine, Memory
from megarl.errors import EngineDown, Interrupted
from megarl.processes import stop_signals
from megarl.resharding.transfer import ShardedWeights
from megarl.tracking.timing import Stopwatch
from megarl.workers.actor import Actor
from megarl.workers.model import ShardedModel
from megarl.workers.offload import Offloadable

logger = logging.getLogger(__name__)


@dataclass(eq=False, repr=False)
class EngineHost:
    """Hosts an engine that has its devices to itself, under `rollout.ranks`.

    All generating ranks call its methods together, while no request is running. The weights are sent only
    if they have changed, or if the engine has lost them.
    """

    engine: Engine
    _weights: ShardedWeights  # a live view of the actor's weights, not a copy
    _ranks: HostGroup
    _config: EngineConfig
    clock: Stopwatch

    def __post_init__(self) -> None:
        self._version = self._revision = self._restarts = 0
        self._sent_revision: int | None = None  # of the weights that the engine holds

    @contextmanager
    def serving(self, version: int, revision: int) -> Iterator[None]:
        """Syncs the weights and lets the engine generate. No device collective may run inside the block.

        `version` is the number of finished steps. `revision` goes up whenever the actor's weights change.
        """
        self._version, self._revision, self._restarts = version, revision, 0
        with self.clock.time("sync"):
            self._make_room_for_weights()
            if self._sent_revision != revision:
                self._send_weights()
            self._make_room_for_cache()
            self.recover()
        yield
        # Not in a `finally`: this waits for other ranks, which after an exception may never come.
        with self.clock.time("sync"):
            self._release_cache()

    def recover(self) -> None:
        """Restarts the lost replicas, if there are any, and sends them the current weights."""
        while self._needs_restart():
            self.engine.start()
            self._release_cache()
            self._send_weights()
            self._make_room_for_cache()

    def _needs_restart(self) -> bool:
        reasons = self._ranks.reduce([self.engine.lost] if self.engine.lost else None, operator.add)
        if not reasons:
            return False
        if self._ranks.reduce(stop_signals.was_signalled(), operator.or_):  # a restart would outlast the job
            raise Interrupted
        self._restarts += 1
        if self._restarts > (limit := self._config.max_restarts):
            raise EngineDown(f"giving up after rollout.max_restarts={limit}: {reasons[0]}")
        if self._ranks.rank == 0:
            logger.warning(f"restarting {len(reasons)} of the replicas: {reasons[0]}")
        return True

    def _send_weights(self) -> None:
        self.engine.load(self._weights, self._version)
        self._sent_revision = self._revision

    def _make_room_for_weights(self) -> None:
        """A dedicated engine keeps its memory, so this and the next two methods have nothing to do."""

    def _make_room_for_cache(self) -> None:
        pass

    def _release_cache(self) -> None:
        pass


class ColocatedHost(EngineHost):
    """Hosts an engine that takes turns with the trainer on the same devices.

    - Memory is handed over in a fixed order, with a CPU barrier at each handover.
    - The engine's weights share the device only with the actor's parameters. The KV cache shares it with none
      of the trainer's memory.
    - After `serving`, the engine keeps its weights until a model needs the device for a pass.
    """

    def __init__(
        self,
        engine: Engine,
        actor: Actor,
        others: Sequence[ShardedModel],
        config: EngineConfig,
        clock: Stopwatch,
    ) -> None:
        """The `others` are offloaded together with the actor's gradients and optimizer state."""
        super().__init__(engine, actor.weights(config.bucket_mb), actor.mesh.job, config, clock)
        self._mesh, self._parameters = actor.mesh, [actor.parameter_memory]
        self._other_memory = [memory for memory in actor.memories if memory is not actor.parameter_memory]
        self._other_memory += [memory for model in others for memory in model.memories]

    def start(self) -> None:
        """SGLang sizes its cache from the memory that is free, so it starts on an empty device."""
        self._offload([*self._other_memory, *self._parameters])
        self.engine.start()
        self._release_cache()
        self.engine.prove_sync(self._weights)
        self._release_weights()

    def _make_room_for_weights(self) -> None:
        if not self._mesh.is_device_lent:
            self._offload(self._other_memory)
            self._resume(Memory.WEIGHTS)
            self._mesh.lend_device(take_back=self._give_device_back)

    def _make_room_for_cache(self) -> None:
        self._offload(self._parameters)
        self._resume(Memory.CACHE)

    def _release_cache(self) -> None:
        self._release(Memory.CACHE, restoring=self._parameters)

    def _release_weights(self) -> None:
        self._release(Memory.WEIGHTS, restoring=self._other_memory)
        if self._config.offload:
            self._sent_revision = None

    def _give_device_back(self) -> None:
        with self.clock.time("sync"):
            self._release_weights()

    def _offload(self, parts: Sequence[Offloadable]) -> None:
        if self._config.offload:
            for part in parts:
                part.offload()
        return_to_driver(self._mesh.device)
        self._ranks.barrier()

    def _release(self, memory: Memory, restoring: Sequence[Offloadable]) -> None:
        if self._config.offload:
            self.engine.release(memory)
        self._ranks.barrier()
        for part in restoring:
            part.restore()

    def _resume(self, memory: Memory) -> None:
        if self._config.offload:
            self.engine.resume(memory)
        self._ranks.barrier()
