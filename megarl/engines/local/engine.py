"""Gathers requests into lockstep batches, which makes generation repeatable to the bit."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from megarl.distributed import Mesh
from megarl.engines.local.decoding import Decoder
from megarl.engines.protocol import Completion, Memory, Request
from megarl.models.placement import transformers_placement
from megarl.models.pretrained import Pretrained
from megarl.resharding.transfer import ShardedWeights


class LocalEngine:
    """Every rank is a replica with the whole model."""

    lockstep = True
    lost = None

    def __init__(self, source: Pretrained, dtype: torch.dtype, mesh: Mesh, borrows: bool = False) -> None:
        """If it `borrows`, it reads the trainer's own memory where it can. Neither may then be offloaded."""
        self._borrows = borrows
        self.leaders = range(mesh.layout.world)
        self._source, self._dtype, self._device = source, dtype, mesh.device
        self._placement = transformers_placement(source.architecture, self.leaders)
        self._lanes = 0
        self._waiting: list[tuple[Request, asyncio.Future[Completion]]] = []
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
        expected = {shard.name: shard.shape for shard in self._placement.shards(0)}
        actual = {name: tuple(parameter.shape) for name, parameter in self.model.named_parameters()}
        differing = sorted(expected.items() ^ actual.items())
        assert not differing, f"the parameter table and transformers disagree on {differing[:4]}"
        if self._borrows and initial.dtype == self._dtype:
            for name, held in initial.views(self._placement).items():
                self.model.get_parameter(name).data = held  # which makes its copy in `load` cost nothing

    def load(self, weights: ShardedWeights, version: int) -> None:
        self.decoder.forget()
        parameters = dict(self.model.named_parameters())
        for _ in weights.stream(self._placement, lambda shards: parameters):
            pass

    @contextmanager
    def lane(self) -> Iterator[None]:
        self._lanes += 1
        try:
            yield
        finally:
            self._lanes -= 1
            if not self._lanes:  # training may need the memory
                self.decoder.forget()
            self._wake()

    async def generate(self, request: Request) -> Completion:
        future: asyncio.Future[Completion] = asyncio.get_running_loop().create_future()
        self._waiting.append((request, future))
        self._wake()
        return await future

    def _wake(self) -> None:
        # As a task, it looks at the lanes only after episodes that were started together have opened theirs.
        if self._waiting and (self._runner is None or self._runner.done()):
            self._runner = asyncio.get_running_loop().create_task(self._run())

    async def _run(self) -> None:
        while self._waiting and len(self._waiting) >= self._lanes:
            batch = sorted((pair for pair in self._waiting if not pair[1].done()), key=lambda p: p[0].order)
            self._waiting = []
            try:
                for ended in self.decoder.decode([request for request, _ in batch]):
                    for number, completion in ended.items():
                        if not batch[number][1].done():
                            batch[number][1].set_result(completion)
                    await asyncio.sleep(0)  # finished episodes go on to be graded meanwhile
            except Exception as error:
                for _, future in batch:
                    if not future.done():
                        future.set_exception(error)
