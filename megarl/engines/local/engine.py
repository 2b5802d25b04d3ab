"""The local engine, which gathers asynchronous requests into the decoder's batch.

In lockstep, a batch begins when every open episode has a request, which makes generation repeatable to the
bit. Otherwise a request joins the batch before its next token.
"""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from megarl.concurrency import on_main_thread
from megarl.distributed.ranks import Replicas
from megarl.engines.local.decoding import Completions, Decoder, Order
from megarl.engines.local.network import unmerged_tensors
from megarl.engines.protocol import Completion, Memory, Request
from megarl.models.placement import transformers_placement
from megarl.models.pretrained import Pretrained
from megarl.resharding.transfer import ShardedWeights

PREFILL_TOKENS = 16_384  # the limit of one prefill outside lockstep, unless a single prompt is longer


class LocalEngine:
    """An engine inside the trainer's process. Every rank is a replica with the whole model."""

    lost = None
    cache_tokens = None  # its cache grows as needed

    def __init__(
        self,
        source: Pretrained,
        dtype: torch.dtype,
        replicas: Replicas,
        borrows: bool = False,
        lockstep: bool = True,
        trainer_dtype: torch.dtype | None = None,
    ) -> None:
        """With `borrows`, weights alias the trainer's where possible, so neither may be offloaded."""
        self._borrows, self.lockstep = borrows, lockstep
        self.leaders, self._trainer_dtype = replicas.leaders, trainer_dtype
        self._source, self._dtype, self._device = source, dtype, replicas.device
        self._placement = transformers_placement(source.architecture, self.leaders)
        self._sync_placements = [self._placement]  # what every weight sync transfers
        if adapter := source.adapter:
            unmerged = unmerged_tensors(adapter)
            self._sync_placements = [
                adapter.merging(self._placement, unmerged, only=True),
                adapter.whole(self.leaders, unmerged),
            ]
        self._lacks_base = bool(adapter)
        self.received_share = 0.0
        self._open_episodes = 0
        self._ended_episodes: list[int] = []  # whose slots the decoder has yet to free
        self._waiting: dict[Order, Request] = {}
        self._running: set[Order] = set()
        self._interrupted: set[Order] = set()  # a subset of `_running`
        self._futures: dict[Order, asyncio.Future[Completion]] = {}
        self._runner: asyncio.Task[None] | None = None
        self._released: dict[torch.UntypedStorage, int] = {}  # storages, with their sizes in bytes
        self._decoder: Decoder | None = None  # until it starts

    @property
    def decoder(self) -> Decoder:
        assert self._decoder, "the engine has not started"
        return self._decoder

    @property
    def model(self) -> Any:
        return self.decoder.network.model

    def start(self) -> None:
        self._decoder = Decoder(self._source, self._dtype, self._device, self._trainer_dtype)

    def close(self) -> None:
        if self._decoder:
            self.decoder.clear_cache()
            self.model.to("meta")  # frees the weights, without touching those that are borrowed

    def release(self, memory: Memory) -> None:
        self.decoder.clear_cache()
        if memory is Memory.WEIGHTS:
            self._lacks_base = bool(self._source.adapter)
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
            synced = self._sync_placements[0].shards(self.leaders[0]) if self._source.adapter else []
            merged = {shard.name for shard in synced}  # these must not overwrite the trainer's base weights
            for name, view in initial.views(self._placement).items():
                if name not in merged:
                    self.model.get_parameter(name).data = view  # the copy in `load` then costs nothing
        if self._source.adapter:  # as with SGLang, load the base now, so that no step's sync must send it
            self.load(initial, 0)

    def load(self, weights: ShardedWeights, version: int) -> None:
        assert not self._running, "requests must end or be interrupted before the weights change"
        self.decoder.clear_cache()
        self.decoder.network.forget_features()
        tensors = dict(self.model.named_parameters()) | self.decoder.network.factors
        placements = [self._placement, *self._sync_placements] if self._lacks_base else self._sync_placements
        for placement in placements:
            for _ in weights.stream(placement, lambda shards: tensors):
                pass
        self._lacks_base = False
        received = sum(shard.size for placement in placements for shard in placement.shards(self.leaders[0]))
        self.received_share = received / sum(tensor.numel() for tensor in tensors.values())

    def rest(self) -> None:
        self.decoder.clear_cache()

    @contextmanager
    def episode(self, episode_id: int) -> Iterator[None]:
        self._open_episodes += 1
        try:
            yield
        finally:
            self._open_episodes -= 1
            self._ended_episodes.append(episode_id)
            if self.lockstep and not (self._open_episodes or self._running):  # training may need the memory
                self.rest()
            self._wake()

    async def generate(self, request: Request) -> Completion:
        future = self._futures[request.order] = asyncio.get_running_loop().create_future()
        self._waiting[request.order] = request
        self._wake()
        try:
            return await future
        except asyncio.CancelledError:
            await self.interrupt(request)
            raise

    async def interrupt(self, request: Request) -> None:
        if request.order in self._running:
            self._interrupted.add(request.order)
        elif self._waiting.pop(request.order, None):
            self._resolve({request.order: Completion([], [], finished=False, interrupted=True)})

    def _wake(self) -> None:
        # A task runs later, so it counts the open episodes only after all that started together have opened.
        if self._waiting and (self._runner is None or self._runner.done()):
            self._runner = asyncio.get_running_loop().create_task(self._run())

    async def _run(self) -> None:
        try:
            while work := self._next_work():
                self._resolve(await on_main_thread(work))
        except Exception as error:
            for future in self._futures.values():
                if not future.done():
                    future.set_exception(error)
        finally:
            if self._running:  # after a failure
                self._futures, self._waiting, self._running, self._interrupted = {}, {}, set(), set()
                self.decoder.clear_cache()

    def _next_work(self) -> Callable[[], Completions] | None:
        if self._interrupted:
            return partial(self.decoder.interrupt, set(self._interrupted))
        all_are_waiting = not self._running and len(self._waiting) >= self._open_episodes
        if self._waiting and (all_are_waiting or not self.lockstep):
            requests = self._take_waiting()
            self._running.update(request.order for request in requests)
            ended, self._ended_episodes = self._ended_episodes, []
            return partial(self.decoder.start, requests, ended)
        return self.decoder.advance if self._running else None

    def _take_waiting(self) -> list[Request]:
        """The requests of the next prefill. After a pause, all turns return at once and may not fit."""
        requests: list[Request] = []
        prompts, tokens = set(), 0
        for order in sorted(self._waiting):
            prompt = self._waiting[order].prompt
            if prompt.tobytes() not in prompts:  # a repeated prompt is prefilled only once
                prompts.add(prompt.tobytes())
                tokens += len(prompt)
                if requests and tokens > PREFILL_TOKENS and not self.lockstep:
                    break
            requests.append(self._waiting.pop(order))
        return requests

    def _resolve(self, ended: Completions) -> None:
        for order, completion in ended.items():
            self._running.discard(order)
            self._interrupted.discard(order)
            if not (future := self._futures.pop(order)).done():
                future.set_result(completion)
