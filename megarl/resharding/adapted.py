"""The weights of a model with an adapter. A receiver may ask for the base, the factors, or the two merged."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache

import torch
from torch import Tensor

from megarl.distributed.ranks import Job
from megarl.models.adapter import MERGED
from megarl.models.placement import Placement, Shard
from megarl.resharding.transfer import ShardedWeights, Tensors

Merge = Callable[[str], Tensor]
"""Takes the name of one of this rank's adapted shards."""


class _Merging(dict[str, Tensor]):
    """Only the latest merged shards are kept, so the model is never in memory twice."""

    def __init__(self, tensors: Mapping[str, Tensor], merge: Merge) -> None:
        super().__init__(tensors)
        self.merge = lru_cache(maxsize=2)(torch.no_grad()(merge))

    def __missing__(self, name: str) -> Tensor:
        return self.merge(name.removesuffix(MERGED))


class AdaptedWeights(ShardedWeights):
    def __init__(
        self,
        placement: Placement,
        tensors: Tensors,
        dtype: torch.dtype,
        job: Job,
        bucket_bytes: int,
        merge: Merge,
    ) -> None:
        super().__init__(placement, tensors, dtype, job, bucket_bytes)
        self._tensors: _Merging = _Merging(self._tensors, merge)

    def stream(self, target: Placement, into: Callable[[Sequence[Shard]], Tensors]) -> Iterator[Tensors]:
        self._tensors.merge.cache_clear()
        yield from super().stream(target, into)
        self._tensors.merge.cache_clear()
