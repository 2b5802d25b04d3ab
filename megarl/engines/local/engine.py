"""Gathers requests into lockstep batches, which makes generation repeatable to the bit."""

import asyncio
import copy
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from transformers import AutoModelForCausalLM
from transformers.initialization import no_init_weights

from megarl.compat.cpu_matmul import prefers_onednn, project
from megarl.distributed import Mesh
from megarl.engines.local.attention import ATTENTION
from megarl.engines.local.decoding import decode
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
        self.model: Any = None

    def start(self) -> None:
        """The weights come from the trainer, so none are read or drawn."""
        with no_init_weights(), self._device:
            self.model = AutoModelForCausalLM.from_config(
                copy.deepcopy(self._source.config), dtype=self._dtype, attn_implementation=ATTENTION
            )
        self.model.tie_weights()
        self.model.eval().requires_grad_(False)
        for module in self.model.modules():
            if isinstance(module, torch.nn.Linear) and prefers_onednn(module.weight):
                module.forward = partial(project, weight=module.weight, bias=module.bias)  # type: ignore[method-assign]

    def close(self) -> None:
        self.model = None

    def release(self, memory: Memory) -> None:
        if memory is Memory.WEIGHTS:  # a KV cache lives only as long as its batch
            for parameter in self.model.parameters():
                parameter.untyped_storage().resize_(0)

    def resume(self, memory: Memory) -> None:
        if memory is Memory.WEIGHTS:
            for parameter in self.model.parameters():
                parameter.untyped_storage().resize_(parameter.nbytes)

    def prove_sync(self, initial: ShardedWeights) -> None:
        expected = {shard.name: shard.shape for shard in self._placement.shards(0)}
        actual = {name: tuple(parameter.shape) for name, parameter in self.model.named_parameters()}
        differing = sorted(expected.items() ^ actual.items())
        assert not differing, f"the parameter table and transformers disagree on {differing[:4]}"
        for name, held in initial.views(self._placement).items() if self._borrows else ():
            self.model.get_parameter(name).data = held  # which makes its copy in `load` cost nothing

    def load(self, weights: ShardedWeights, version: int) -> None:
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
                for ended in decode(self.model, [request for request, _ in batch], self._source.stop_ids):
                    for number, completion in ended.items():
                        if not batch[number][1].done():
                            batch[number][1].set_result(completion)
                    await asyncio.sleep(0)  # finished episodes go on to be graded meanwhile
            except Exception as error:
                for _, future in batch:
                    if not future.done():
                        future.set_exception(error)
