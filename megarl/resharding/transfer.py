"""Carries out a resharding plan."""

from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from megarl.distributed.ranks import Job
from megarl.models.placement import Placement, Shard
from megarl.resharding.plan import Bucket, Exchange, Region, Transfer, aligned, plan_transfer
from megarl.resharding.quantize import Quantizer

Tensors = Mapping[str, Tensor]


class ShardedWeights:
    """A model's weights as a job's ranks hold them. A rank that does not train has no tensors."""

    def __init__(
        self, placement: Placement, tensors: Tensors, dtype: torch.dtype, job: Job, bucket_bytes: int
    ) -> None:
        self._placement = placement
        self._tensors = {name: tensor.detach() for name, tensor in tensors.items()}
        self.dtype, self.job = dtype, job
        self._capacity = max(1, bucket_bytes)
        self._plans: dict[Placement, list[Bucket]] = {}
        self._quantizers: dict[Placement, Quantizer] = {}

    def plan(self, target: Placement) -> list[Bucket]:
        if target not in self._plans:
            quantizer = self._quantizers[target] = Quantizer(self._placement, target)
            self._plans[target] = plan_transfer(
                quantizer.placement, target, self.job.rank, self.job.nodes, self._capacity, self.dtype
            )
        return self._plans[target]

    def allocate(self, target: Placement) -> Tensor:
        """A flat buffer that holds any one of this rank's buckets."""
        sizes = (sum(aligned(s.nbytes(self.dtype)) for s in bucket.shards) for bucket in self.plan(target))
        return torch.empty(max(sizes) // self.dtype.itemsize, dtype=self.dtype, device=self.job.device)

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
        held = ChainMap(self._quantizers[target].quantize(self._tensors, self.job), self._tensors)
        exchanges = [exchange for bucket in plan for exchange in bucket.exchanges]
        outbox = self._box([exchange.sends for exchange in exchanges])
        inbox = self._box([exchange.receives for exchange in exchanges])
        for bucket in plan:
            tensors = into(bucket.shards)
            for shard in bucket.shards:
                if shard.padded:
                    tensors[shard.name].zero_()
            for source, destination in bucket.copies:
                view(tensors, destination).copy_(view(held, source))
            for exchange in bucket.exchanges:
                self._exchange(exchange, tensors if exchange.is_relayed else held, tensors, outbox, inbox)
            yield tensors

    def copy_to_host(self, target: Placement) -> dict[str, Tensor]:
        """All of this rank's shards under a small `target`, such as an adapter. Every rank must call it."""
        buckets = self.stream(target, partial(carve, self.allocate(target)))
        return {name: tensor.to("cpu", copy=True) for bucket in buckets for name, tensor in bucket.items()}

    def _exchange(
        self, exchange: Exchange, held: Tensors, into: Tensors, outbox: Tensor, inbox: Tensor
    ) -> None:
        # In the order of shards, as one that has an adapter is merged each time that it is looked up anew.
        for region, packed in sorted(_slots(exchange.sends, outbox), key=lambda slot: slot[0].shard):
            tensor = view(held, region)
            packed.view(tensor.shape).copy_(tensor)
        sides = (dist.isend, exchange.sends, outbox), (dist.irecv, exchange.receives, inbox)
        operations = [
            dist.P2POp(operation, part, message.peer, self.job.device_group)
            for operation, messages, box in sides
            for message, part in zip(messages, _parts(box, [m.nbytes for m in messages]), strict=True)
        ]
        for work in dist.batch_isend_irecv(operations):
            work.wait()
        for region, packed in _slots(exchange.receives, inbox):
            tensor = view(into, region)
            tensor.copy_(packed.view(tensor.shape))

    def _box(self, batches: Sequence[Sequence[Transfer]]) -> Tensor:
        size = max((sum(message.nbytes for message in batch) for batch in batches), default=0)
        return torch.empty(size, dtype=torch.uint8, device=self.job.device)


def carve(buffer: Tensor, shards: Sequence[Shard]) -> dict[str, Tensor]:
    """Lays `shards` one after another in a flat buffer, whose dtype is that of the weights."""
    parts = (
        _parts(buffer.view(torch.uint8), [shard.nbytes(buffer.dtype) for shard in shards]) if shards else []
    )
    return {
        shard.name: part.view(shard.dtype or buffer.dtype).view(shard.shape)
        for shard, part in zip(shards, parts, strict=True)
    }


def view(tensors: Tensors, region: Region) -> Tensor:
    tensor = tensors[region.shard] if region.expert is None else tensors[region.shard][region.expert]
    return tensor.narrow(region.axis, region.start, region.length)


def _slots(messages: Sequence[Transfer], box: Tensor) -> Iterator[tuple[Region, Tensor]]:
    """Each region of the messages beside its flat place in `box`."""
    regions = [region for message in messages for region in message.regions]
    for region, part in zip(regions, _parts(box, [region.nbytes for region in regions]), strict=True):
        yield region, part.view(region.dtype)


def _parts(box: Tensor, sizes: Sequence[int]) -> Iterator[Tensor]:
    offset = 0
    for size in sizes:
        yield box[offset : offset + size]
        offset += aligned(size)
