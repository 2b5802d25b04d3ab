"""Weight sync to dedicated generating ranks. They request a placement, and the trainers send shards."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from megarl.models.placement import Placement, Shard
from megarl.resharding.transfer import ShardedWeights, Tensors


@dataclass(frozen=True)
class StreamRequest:
    """Asks the trainers to stream their weights to a target placement."""

    number: int  # identifies the target
    target: Placement | None  # the first time only, as it is large


@dataclass(eq=False, repr=False, kw_only=True)
class RemoteWeights(ShardedWeights):
    """The weights, on a rank that holds none. `ask` must reach `WeightProvider.send` on every trainer."""

    ask: Callable[[StreamRequest], object]
    _numbers: dict[Placement, int] = field(default_factory=dict, init=False)

    def stream(self, target: Placement, into: Callable[[Sequence[Shard]], Tensors]) -> Iterator[Tensors]:
        is_new = target not in self._numbers
        number = self._numbers.setdefault(target, len(self._numbers))
        self.ask(StreamRequest(number, target if is_new else None))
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
