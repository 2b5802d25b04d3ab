"""A decode step as one CUDA graph, from the input tokens to the sampled tokens."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from megarl.distributed.exclusive import DEVICE_LOCK
from megarl.engines.local.attention import DecodeAll
from megarl.engines.local.cache import KVCache
from megarl.engines.local.network import Network
from megarl.engines.local.sampling import SampledBatch, draw
from megarl.engines.protocol import Sampling
from megarl.samples import Floats, Integers


@dataclass(frozen=True)
class DecodeInputs:
    """The inputs of one decode step. All fields are [sequences], in ascending order of slot."""

    slots: Integers
    tokens: Integers
    positions: Integers  # in the cache
    draws: Floats
    rope_shifts: Integers | int = 0

    @property
    def rope_positions(self) -> Integers:
        return self.positions + self.rope_shifts


class GraphedStep:
    """A graphed decode step for all slots. Idle slots attend to one token, and write to their last row."""

    def __init__(self, network: Network, cache: KVCache, sampling: Sampling) -> None:
        self._network, self._cache, self.sampling = network, cache, sampling
        self._shape = cache.slots, cache.max_tokens
        self._indices = torch.zeros(4, cache.slots, dtype=torch.int64, device=cache.device)
        self._draws = torch.zeros(cache.slots, dtype=torch.float64, device=cache.device)
        self._run_graph: Callable[[], SampledBatch] | None = None

    def is_valid_for(self, cache: KVCache, sampling: Sampling) -> bool:
        """False once the cache has grown, since that moves it in memory."""
        return self._shape == (cache.slots, cache.max_tokens) and self.sampling == sampling

    def __call__(self, inputs: DecodeInputs) -> SampledBatch:
        """The result has a row for each slot, and is overwritten by the next call."""
        slots, max_tokens = self._shape
        indices, draws = np.tile([[0], [max_tokens - 1], [1], [0]], slots), np.zeros(slots)
        indices[:, inputs.slots] = (
            inputs.tokens,
            inputs.positions,
            inputs.positions + 1,
            inputs.rope_positions,
        )
        draws[inputs.slots] = inputs.draws
        self._indices.copy_(torch.from_numpy(indices))
        self._draws.copy_(torch.from_numpy(draws))
        if self._run_graph is None:
            with DEVICE_LOCK:
                self._run_graph = capture(self._step)
        return self._run_graph()

    def _step(self) -> SampledBatch:
        network, (tokens, positions, lengths, rope_positions) = self._network, self._indices
        attend = DecodeAll(self._cache, positions, lengths)
        logits = network.logits(network.hidden(tokens, rope_positions, attend))
        return draw(logits, self.sampling, self._draws)


@functools.cache
def _side_stream() -> torch.cuda.Stream:
    """One reused stream, as torch 2.11 keeps a cuBLAS workspace for every stream that it has seen."""
    return torch.cuda.Stream()


def capture(step: Callable[[], SampledBatch]) -> Callable[[], SampledBatch]:
    """Captures `step` after two warm-up runs, which are harmless: each writes the same keys and values."""
    stream = _side_stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()  # compiles kernels and makes the libraries' workspaces
        # A device sync during capture would break it, and perhaps the stream. Here a sync only raises.
        torch.cuda.set_sync_debug_mode("error")
        try:
            step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        sampled = step()

    def run_graph() -> SampledBatch:
        graph.replay()
        return sampled

    return run_graph
