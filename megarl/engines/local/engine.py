"""Gathers requests into the decoder's batch.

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
from megarl.engines.local.decoding import Decoder, FinishedReply, Order
from megarl.engines.local.network import unmerged_tensors
from megarl.engines.protocol import Completion, Memory, Request
from megarl.models.placement import transformers_placement
from megarl.models.pretrained import Pretrained
from megarl.resharding.transfer import ShardedWeights

PREFILL_TOKENS = 16_384  # in one pass outside lockstep, unless one prompt has more


class LocalEngine:
    """Every rank is a replica with the whole model."""

    lost = None
    cache_tokens = None  # its cache grows as needed

    def __init__(
        self,
        source: Pretrained,
        dtype: torch.dtype,
        replicas: Replicas,
        borrows: bool = False,
        lockstep: bool = True,
    ) -> None:
        """If it `borrows`, it reads the trainer's own memory where it can. Neither may then be offloaded."""
        self._borrows, self.lockstep = borrows, lockstep
        self.leaders = replicas.leaders
        self._source, self._dtype, self._device = source, dtype, replicas.device
        self._placement = transformers_placement(source.architecture, self.leaders)
        self._changing = [self._placement]  # what each version brings
        if adapter := source.adapter:
            unmerged = unmerged_tensors(adapter)
            self._changing = [
                adapter.merging(self._placement, unmerged, only=True),
                adapter.whole(self.leaders, unmerged),
            ]
        self._lacks_base = bool(adapter)
        self.received_share = 0.0
        self._episodes = 0
        self._ended_episodes: list[int] = []  # whose slots the decoder has yet to free
        self._waiting: dict[Order, Request] = {}
        self._running: set[Order] = set()
        self._interrupted: set[Order] = set()  # of those that are running
        self._answers: dict[Order, asyncio.Future[Completion]] = {}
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
            changing = self._changing[0].shards(self.leaders[0]) if self._source.adapter else []
            merged = {shard.name for shard in changing}  # which must not overwrite the trainer's base
            views = {
                name: held for name, held in initial.views(self._placement).items() if name not in merged
            }
            for name, held in views.items():
                self.model.get_parameter(name).data = held  # which makes its copy in `load` cost nothing
        if self._source.adapter:  # so that no step's sync has to bring the base, as with SGLang
            self.load(initial, 0)

    def load(self, weights: ShardedWeights, version: int) -> None:
        assert not self._running, "requests must end or be interrupted before the weights change"
        self.decoder.forget()
        tensors = dict(self.model.named_parameters()) | self.decoder.network.factors
        placements = [self._placement, *self._changing] if self._lacks_base else self._changing
        for placement in placements:
            for _ in weights.stream(placement, lambda shards: tensors):
                pass
        self._lacks_base = False
        handed = sum(shard.size for placement in placements for shard in placement.shards(self.leaders[0]))
        self.received_share = handed / sum(tensor.numel() for tensor in tensors.values())

    def rest(self) -> None:
        self.decoder.forget()

    @contextmanager
    def episode(self, episode_id: int) -> Iterator[None]:
        self._episodes += 1
        try:
            yield
        finally:
            self._episodes -= 1
            self._ended_episodes.append(episode_id)
            if self.lockstep and not (self._episodes or self._running):  # training may need the memory
                self.rest()
            self._wake()

    async def generate(self, request: Request) -> Completion:
        answer = self._answers[request.order] = asyncio.get_running_loop().create_future()
        self._waiting[request.order] = request
        self._wake()
        try:
            return await answer
        except asyncio.CancelledError:
            await self.interrupt(request)
            raise

    async def interrupt(self, request: Request) -> None:
        if request.order in self._running:
            self._interrupted.add(request.order)
        elif self._waiting.pop(request.order, None):
            self._answer({request.order: Completion([], [], finished=False, interrupted=True)})

    def _wake(self) -> None:
        # As a task, it counts the open episodes only after all that were started together have opened.
        if self._waiting and (self._runner is None or self._runner.done()):
            self._runner = asyncio.get_running_loop().create_task(self._run())

    async def _run(self) -> None:
        try:
            while work := self._next_work():
                self._answer(await on_main_thread(work))
        except Exception as error:
            for answer in self._answers.values():
                if not answer.done():
                    answer.set_exception(error)
        finally:
            if self._running:  # after a failure
                self._answers, self._waiting, self._running, self._interrupted = {}, {}, set(), set()
                self.decoder.forget()

    def _next_work(self) -> Callable[[], FinishedReply] | None:
        if self._interrupted:
            return partial(self.decoder.interrupt, set(self._interrupted))
        all_are_waiting = not self._running and len(self._waiting) >= self._episodes
        if self._waiting and (all_are_waiting or not self.lockstep):
            requests = self._take_waiting()
            self._running.update(request.order for request in requests)
            ended, self._ended_episodes = self._ended_episodes, []
            return partial(self.decoder.start, requests, ended)
        return self.decoder.advance if self._running else None

    def _take_waiting(self) -> list[Request]:
        """After a pause, every turn comes back at once with all its tokens. One pass may not hold them."""
        requests: list[Request] = []
        prompts, tokens = set(), 0
        for order in sorted(self._waiting):
            prompt = self._waiting[order].prompt
            if prompt.tobytes() not in prompts:  # else it shares a prefill
                prompts.add(prompt.tobytes())
                tokens += len(prompt)
                if requests and tokens > PREFILL_TOKENS and not self.lockstep:
                    break
            requests.append(self._waiting.pop(order))
        return requests

    def _answer(self, ended: FinishedReply) -> None:
        for order, completion in ended.items():
            self._running.discard(order)
            self._interrupted.discard(order)
            if not (answer := self._answers.pop(order)).done():
                answer.set_result(completion)
