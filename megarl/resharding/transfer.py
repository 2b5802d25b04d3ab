"""Carries out a resharding plan."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from megarl.distributed.ranks import Job
from megarl.models.placement import Placement, Shard
from megarl.resharding.plan import Bucket, Exchange, Message, Region, plan_transfer

Tensors = Mapping[str, Tensor]


class ShardedWeights:
    """A model's weights as a job's ranks hold them. A rank that does not train has no tensors."""

    def __init__(
        self, placement: Placement, tensors: Tensors, dtype: torch.dtype, job: Job, bucket_bytes: int
    ) -> None:
        self._placement = placement
        self._tensors = {name: tensor.detach() for name, tensor in tensors.items()}
        self.dtype, self.job = dtype, job
        self._capacity = max(1, bucket_bytes // self.dtype.itemsize)
        self._plans: dict[Placement, list[Bucket]] = {}

    def plan(self, target: Placement) -> list[Bucket]:
        if target not in self._plans:
            job = self.job
            self._plans[target] = plan_transfer(self._placement, target, job.rank, job.nodes, self._capacity)
        return self._plans[target]

    def allocate(self, target: Placement) -> Tensor:
        """A flat buffer that holds any one of this rank's buckets."""
        size = max(sum(shard.size for shard in bucket.shards) for bucket in self.plan(target))
        return self._empty(size)

    def views(self, target: Placement) -> dict[str, Tensor]:
        """Those of this rank's shards under `target` that it already holds whole and in one piece."""
        found = {}
        for bucket in self.plan(target):
            shapes = {shard.name: shard.shape for shard in bucket.shards}
            for source, destination in bucket.copies:
                held = view(self._tensors, source)
                if held.shape == shapes[destination.shard] and held.is_contiguous():
                    found[destination.shard] = held
        return found

    def stream(self, target: Placement, into: Callable[[Sequence[Shard]], Tensors]) -> Iterator[Tensors]:
        """Yields this rank's shards under `target`, a bucket at a time. Every rank must run it to the end.

        `into` says where a bucket's shards are to be written.
        """
        plan = self.plan(target)
        exchanges = [exchange for bucket in plan for exchange in bucket.exchanges]
        outbox = self._empty(max((e.send.size for e in exchanges if e.send), default=0))
        inbox = self._empty(max((e.receive.size for e in exchanges if e.receive), default=0))
        for bucket in plan:
            tensors = into(bucket.shards)
            for shard in bucket.shards:
                if shard.padded:
                    tensors[shard.name].zero_()
            for source, destination in bucket.copies:
                view(tensors, destination).copy_(view(self._tensors, source))
            for exchange in bucket.exchanges:
                self._exchange(exchange, tensors, outbox, inbox)
            yield tensors

    def copy_to_host(self, target: Placement) -> dict[str, Tensor]:
        """All of this rank's shards under a small `target`, such as an adapter. Every rank must call it."""
        buckets = self.stream(target, partial(carve, self.allocate(target)))
        return {name: tensor.to("cpu", copy=True) for bucket in buckets for name, tensor in bucket.items()}

    def _exchange(self, exchange: Exchange, tensors: Tensors, outbox: Tensor, inbox: Tensor) -> None:
        send, receive, group = exchange.send, exchange.receive, self.job.device_group
        operations = []
        if send:
            for region, packed in _laid_out(send, self._tensors, outbox):
                packed.copy_(region)
            operations.append(dist.P2POp(dist.isend, outbox[: send.size], send.peer, group))
        if receive:
            operations.append(dist.P2POp(dist.irecv, inbox[: receive.size], receive.peer, group))
        for work in dist.batch_isend_irecv(operations):
            work.wait()
        if receive:
            for region, packed in _laid_out(receive, tensors, inbox):
                region.copy_(packed)

    def _empty(self, size: int) -> Tensor:
        return torch.empty(size, dtype=self.dtype, device=self.job.device)


def carve(buffer: Tensor, shards: Sequence[Shard]) -> dict[str, Tensor]:
    """Lays `shards` end to end in a flat buffer."""
    sizes = [shard.size for shard in shards]
    parts = buffer[: sum(sizes)].split(sizes) if shards else []
    return {shard.name: part.view(shard.shape) for shard, part in zip(shards, parts, strict=True)}


def view(tensors: Tensors, region: Region) -> Tensor:
    tensor = tensors[region.shard] if region.expert is None else tensors[region.shard][region.expert]
    return tensor.narrow(region.axis, region.start, region.length)


def _laid_out(message: Message, tensors: Tensors, box: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Each region of a message beside its place in the flat `box`."""
    parts = box[: message.size].split([region.size for region in message.regions])
    for region, part in zip(message.regions, parts, strict=True):
        tensor = view(tensors, region)
        yield tensor, part.view(tensor.shape)
