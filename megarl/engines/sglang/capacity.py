"""How SGLang's share of a GPU divides into weights, KV cache and delta nets' states."""

from dataclasses import dataclass

from megarl.config.engine import EngineLayout
from megarl.models.architecture import Architecture
from megarl.models.blocks.base import RecurrentBlock, SoftmaxAttention
from megarl.models.serving import weight_bytes

# Further requests wait in SGLang's queue. It budgets 2 MiB of CUDA graphs a request, outside its fraction.
MOST_RUNNING = 1024
# With its overlap scheduler and prefix cache, SGLang 1.0.1 admits a request for every five state slots.
SLOTS_PER_REQUEST = 5
# Caps a running request's assumed length, as an agent's only limit may be a context that it never fills.
_MAX_ASSUMED_TOKENS = 8192
# What a restarted server may take of the free memory. The rest is for its activations and graphs.
_LARGEST_FRACTION = 0.9


@dataclass(frozen=True)
class Workload:
    """What a run asks of a replica."""

    episodes: int  # the most that run at once
    longest: int  # the most tokens in an episode
    reserved: float  # bytes of each GPU that `rollout.memory_fraction=auto` leaves for everything else


@dataclass(frozen=True)
class Capacity:
    """What a replica can hold, summed over its attention DP ranks."""

    cache_tokens: int
    requests: int  # the most that run at once, if their tokens fit
    state_slots: int  # for delta nets


def replica_capacity(
    model: Architecture, layout: EngineLayout, width: int, pool: float, workload: Workload
) -> Capacity:
    """Divides `pool`, SGLang's bytes on each GPU. `width` is the bytes per element.

    A running request is assumed to hold half of the longest episode in the KV cache. Delta nets get state
    slots for as many requests as then fit, whereas SGLang's default is a fixed share whatever the lengths.
    """
    attentions = model.by_layer(SoftmaxAttention).values()
    per_token = width * sum(block.cached_per_token(layout.attention_tp) for block in attentions)
    nets = [block.part(layout.attention_tp) for block in model.by_layer(RecurrentBlock).values()]
    per_request = SLOTS_PER_REQUEST * sum(net.state_bytes(width) for net in nets)
    free, dp = max(0.0, pool - weight_bytes(model, layout, width)), layout.attention_dp
    requests = MOST_RUNNING // dp
    if nets:
        fitting = int(free // (per_request + per_token * min(workload.longest / 2, _MAX_ASSUMED_TOKENS)))
        requests = max(1, min(requests, fitting, -(-workload.episodes // dp)))
    tokens = int(max(0.0, free - requests * per_request) // per_token)
    return Capacity(dp * tokens, dp * requests, dp * requests * SLOTS_PER_REQUEST if nets else 0)


class MemoryBudget:
    """Turns `rollout.memory_fraction` into SGLang's flag, a share of the memory that is free as it starts.

    A restarted server gets as many bytes as the first one had, although by then the trainer has added
    NCCL's buffers and, with `rollout.offload` off, Adam's state.
    """

    def __init__(self, fraction: float | None, reserved: float = 0) -> None:
        """Without a `fraction`, SGLang gets the whole GPU except for the `reserved` bytes."""
        self._fraction, self._reserved = fraction, reserved
        self._pool: float | None = None

    def fraction_of(self, free: int, total: int) -> float:
        if self._pool is None:
            self._pool = self._fraction * free if self._fraction else total - self._reserved
        return min(self._pool / free, max(self._fraction or 0, _LARGEST_FRACTION))
