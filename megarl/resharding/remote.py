"""Weight sync to dedicated generating ranks. They request a placement, and the trainers send shards."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch

from megarl.distributed.ranks import Job
from megarl.models.placement import Placement, Shard
from megarl.resharding.transfer import ShardedWeights, Tensors


@dataclass(frozen=True)
class StreamRequest:
    """Asks the trainers to stream their weights to a target placement."""

    number: int  # identifies the target
    target: Placement | None  # the first time only, as it is large


class RemoteWeights(ShardedWeights):
    """The weights, on a rank that holds none. `ask` must reach `WeightProvider.send` on every trainer."""

    def __init__(
        self,
        placement: Placement,
        dtype: torch.dtype,
        job: Job,
        bucket_bytes: int,
        ask: Callable[[StreamRequest], object],
    ) -> None:
        super().__init__(placement, {}, dtype, job, bucket_bytes)
        self._ask = ask
        self._numbers: dict[Placement, int] = {}

    def stream(self, target: Placement, into: Callable[[Sequence[Shard]], Tensors]) -> Iterator[Tensors]:
        is_new = target not in self._numbers
        number = self._numbers.setdefault(target, len(self._numbers))
        self._ask(StreamRequest(number, target if is_new else None))
        return super().stream(target, into)


class WeightProvider:
    """Serves the requests of `RemoteWeights` on a training rank."""

    def __init__(self, weights: ShardedWeights) -> None:
        self._weights = weights
        self._targets: dict[int, Placement] = {}

    def send(self, request: StreamRequest) -> None:
        if request.target:
            self._targets[request.number] = request.target
        for _ in self._weights.stream(self._targets[request.number], lambda shards: {}):
            pass
