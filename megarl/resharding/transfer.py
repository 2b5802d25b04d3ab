"""Sharded weights, and their transfer to another placement by a resharding plan."""

from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial

import torch
import torch.distributed as dist
from torch import Tensor

from megarl.distributed.ranks import Job
from megarl.models.adapter import MERGED
from megarl.models.placement import Placement, Shard
from megarl.resharding.plan import Bucket, Exchange, Region, Transfer, aligned, plan_transfer
from megarl.resharding.quantize import Quantizer

Tensors = Mapping[str, Tensor]
Merge = Callable[[str], Tensor]  # returns this rank's shard of that name, with its adapter merged in


@dataclass(eq=False, repr=False)
class ShardedWeights:
    """A model's weights as a job's ranks hold them. A rank that does not train has no tensors.

    With LoRA and `merge`, a target may ask for the base, the factors, or the two merged.
    """

    placement: Placement
    tensors: dict[str, Tensor]
    dtype: torch.dtype
    job: Job
    bucket_bytes: int
    merge: Merge | None = None

    def __post_init__(self) -> None:
        self.tensors = {name: tensor.detach() for name, tensor in self.tensors.items()}
        self._plans: dict[Placement, list[Bucket]] = {}
        self._quantizers: dict[Placement, Quantizer] = {}

    def plan(self, target: Placement) -> list[Bucket]:
        if target not in self._plans:
            quantizer = self._quantizers[target] = Quantizer(self.placement, target)
            source, job, capacity = quantizer.placement, self.job, max(1, self.bucket_bytes)
            self._plans[target] = plan_transfer(source, target, job.rank, job.nodes, capacity, self.dtype)
        return self._plans[target]

    def allocate(self, target: Placement) -> Tensor:
        """A flat buffer that holds any one of this rank's buckets."""
        sizes = (sum(aligned(s.nbytes(self.dtype)) for s in bucket.shards) for bucket in self.plan(target))
        return torch.empty(max(sizes) // self.dtype.itemsize, dtype=self.dtype, device=self.job.device)

    def views(self, target: Placement) -> dict[str, Tensor]:
        """Views of this rank's `target` shards, for those that it already holds whole and contiguous."""
        views = {}
        for bucket in self.plan(target):
            shapes = {shard.name: shard.shape for shard in bucket.shards}
            for source, destination in bucket.copies:
                tensor = view(self.tensors, source)
                if tensor.shape == shapes[destination.shard] and tensor.is_contiguous():
                    views[destination.shard] = tensor
        return views

    def stream(self, target: Placement, into: Callable[[Sequence[Shard]], Tensors]) -> Iterator[Tensors]:
        """Yields this rank's shards under `target`, a bucket at a time. Every rank must run it to the end.

        `into` says where a bucket's shards are to be written.
        """
        plan = self.plan(target)
        held = _MergingTensors(self.tensors, self.merge) if self.merge else self.tensors
        sources = ChainMap(self._quantizers[target].quantize(held, self.job), held)
        exchanges = [exchange for bucket in plan for exchange in bucket.exchanges]
        outbox = self._message_buffer([exchange.sends for exchange in exchanges])
        inbox = self._message_buffer([exchange.receives for exchange in exchanges])
        for bucket in plan:
            tensors = into(bucket.shards)
            for shard in bucket.shards:
                if shard.padded:
                    tensors[shard.name].zero_()
            for source, destination in bucket.copies:
                view(tensors, destination).copy_(view(sources, source))
            for exchange in bucket.exchanges:
                self._exchange(exchange, tensors if exchange.is_relayed else sources, tensors, outbox, inbox)
            yield tensors

    def copy_to_host(self, target: Placement) -> dict[str, Tensor]:
        """All of this rank's shards under a small `target`, such as an adapter. Every rank must call it."""
        buckets = self.stream(target, partial(carve, self.allocate(target)))
        return {name: tensor.to("cpu", copy=True) for bucket in buckets for name, tensor in bucket.items()}

    def _exchange(
        self, exchange: Exchange, sources: Tensors, into: Tensors, outbox: Tensor, inbox: Tensor
    ) -> None:
        # Sorted by shard, because an adapted shard would be merged again if it were looked up later.
        for region, packed in sorted(_packed_regions(exchange.sends, outbox), key=lambda pair: pair[0].shard):
            tensor = view(sources, region)
            packed.view(tensor.shape).copy_(tensor)
        sides = (dist.isend, exchange.sends, outbox), (dist.irecv, exchange.receives, inbox)
        operations = [
            dist.P2POp(operation, part, message.peer, self.job.device_group)
            for operation, messages, buffer in sides
            for message, part in zip(messages, _parts(buffer, [m.nbytes for m in messages]), strict=True)
        ]
        for work in dist.batch_isend_irecv(operations):
            work.wait()
        for region, packed in _packed_regions(exchange.receives, inbox):
            tensor = view(into, region)
            tensor.copy_(packed.view(tensor.shape))

    def _message_buffer(self, batches: Sequence[Sequence[Transfer]]) -> Tensor:
        size = max((sum(message.nbytes for message in batch) for batch in batches), default=0)
        return torch.empty(size, dtype=torch.uint8, device=self.job.device)


def carve(buffer: Tensor, shards: Sequence[Shard]) -> dict[str, Tensor]:
    """Lays `shards` one after another in a flat buffer, whose dtype is that of the weights."""
    sizes = [shard.nbytes(buffer.dtype) for shard in shards]
    parts = _parts(buffer.view(torch.uint8), sizes) if shards else []
    return {
        shard.name: part.view(shard.dtype or buffer.dtype).view(shard.shape)
        for shard, part in zip(shards, parts, strict=True)
    }


def view(tensors: Tensors, region: Region) -> Tensor:
    tensor = tensors[region.shard] if region.expert is None else tensors[region.shard][region.expert]
    return tensor.narrow(region.axis, region.start, region.length)


def _packed_regions(messages: Sequence[Transfer], buffer: Tensor) -> Iterator[tuple[Region, Tensor]]:
    """Yields each region of the messages with its flat slice of `buffer`."""
    regions = [region for message in messages for region in message.regions]
    for region, part in zip(regions, _parts(buffer, [region.nbytes for region in regions]), strict=True):
        yield region, part.view(region.dtype)


def _parts(buffer: Tensor, sizes: Sequence[int]) -> Iterator[Tensor]:
    offset = 0
    for size in sizes:
        yield buffer[offset : offset + size]
        offset += aligned(size)


class _MergingTensors(dict[str, Tensor]):
    """Merges shards on lookup. Only the latest two are cached, so the model is never in memory twice."""

    def __init__(self, tensors: Mapping[str, Tensor], merge: Merge) -> None:
        super().__init__(tensors)
        self._merge = lru_cache(maxsize=2)(torch.no_grad()(merge))

    def __missing__(self, name: str) -> Tensor:
        return self._merge(name.removesuffix(MERGED))
