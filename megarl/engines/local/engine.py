"""Gathers requests into lockstep batches, which makes generation repeatable to the bit."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from megarl.distributed.ranks import Replicas
from megarl.engines.local.decoding import Decoder
from megarl.engines.protocol import Completion, Memory, Request
from megarl.models.placement import transformers_placement
from megarl.models.pretrained import Pretrained
from megarl.resharding.transfer import ShardedWeights


class LocalEngine:
    """Every rank is a replica with the whole model."""

    lockstep = True
    lost = None

    def __init__(
        self, source: Pretrained, dtype: torch.dtype, replicas: Replicas, borrows: bool = False
    ) -> None:
        """If it `borrows`, it reads the trainer's own memory where it can. Neither may then be offloaded."""
        self._borrows = borrows
        self.leaders = replicas.leaders
        self._source, self._dtype, self._device = source, dtype, replicas.device
        self._placement = transformers_placement(source.architecture, self.leaders)
        self._episodes = 0
        self._waiting: list[tuple[Request, asyncio.Future[Completion]]] = []
        self._running: set[tuple[int, ...]] = set()  # the `order` of each request in the batch
        self._runner: asyncio.Task[None] | None = None
        self._released: dict[torch.UntypedStorage, int] = {}  # and their sizes
        self.model: Any = None  # until it starts

    def start(self) -> None:
        self.decoder = Decoder(self._source, self._dtype, self._device)
        self.model = self.decoder.network.model

    def close(self) -> None:
        if self.model is not None:
            self.decoder.forget()
            self.model.to("meta")  # frees the weights, without touching those that are borrowed

    def release(self, memory: Memory) -> None:
        self.decoder.forget()
        if memory is Memory.WEIGHTS:
            storages = {parameter.untyped_storage() for parameter in self.model.parameters()}
            self._released = {storage: storage.nbytes() for storage in storages}
            for storage in storages:
                storage.resize_(0)

    def resume(self, memory: Memory) -> None:
        if memory is Memory.WEIGHTS:
            for storage, size in self._released.items():
                storage.resize_(size)
            self._released = {}

    def prove_sync(self, initial: ShardedWeights) -> None:
        expected = {shard.name: shard.shape for shard in self._placement.shards(self.leaders[0])}
        actual = {name: tuple(parameter.shape) for name, parameter in self.model.named_parameters()}
        differing = sorted(expected.items() ^ actual.items())
        assert not differing, f"the parameter table and transformers disagree on {differing[:4]}"
        if self._borrows and initial.dtype == self._dtype:
            for name, held in initial.views(self._placement).items():
                self.model.get_parameter(name).data = held  # which makes its copy in `load` cost nothing

    def load(self, weights: ShardedWeights, version: int) -> None:
        assert not self._running, "requests must end or be interrupted before the weights change"
        self.decoder.forget()
        parameters = dict(self.model.named_parameters())
        for _ in weights.stream(self._placement, lambda shards: parameters):
            pass

    @contextmanager
    def episode(self) -> Iterator[None]:
        self._episodes += 1
        try:
            yield
        finally:
            self._episodes -= 1
            if not self._episodes:  # training may need the memory
                self.decoder.forget()
            self._wake()

    async def generate(self, request: Request) -> Completion:
        future: asyncio.Future[Completion] = asyncio.get_running_loop().create_future()
        self._waiting.append((request, future))
        self._wake()
        return await future

    async def interrupt(self, request: Request) -> None:
        if request.order in self._running:
            self.decoder.interrupted.add(request.order)
        for waiting, future in self._waiting:
            if waiting.order == request.order and not future.done():
                future.set_result(Completion([], [], finished=False, interrupted=True))
        self._waiting = [(waiting, future) for waiting, future in self._waiting if not future.done()]

    def _wake(self) -> None:
        # As a task, it counts the open episodes only after all that were started together have opened.
        if self._waiting and (self._runner is None or self._runner.done()):
            self._runner = asyncio.get_running_loop().create_task(self._run())

    async def _run(self) -> None:
        while self._waiting and len(self._waiting) >= self._episodes:
            batch = [(request, future) for request, future in self._waiting if not future.done()]
            batch.sort(key=lambda pair: pair[0].order)
            self._waiting = []
            await self._decode([request for request, _ in batch], [future for _, future in batch])

    async def _decode(self, requests: list[Request], futures: list[asyncio.Future[Completion]]) -> None:
        self._running = {request.order for request in requests}
        try:
            for ended in self.decoder.decode(requests):
                for number, completion in ended.items():
                    self._running.remove(requests[number].order)
                    if not futures[number].done():
                        futures[number].set_result(completion)
                await asyncio.sleep(0)  # finished episodes go on to be graded meanwhile
        except Exception as error:
            for future in futures:
                if not future.done():
                    future.set_exception(error)
        finally:
            self._running = set()
