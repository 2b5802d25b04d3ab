"""A decode step as one CUDA graph, from the tokens that go in to those that are drawn."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from megarl.distributed.exclusive import DEVICE_LOCK
from megarl.engines.local.attention import DecodeAll
from megarl.engines.local.cache import KVCache
from megarl.engines.local.network import Network
from megarl.engines.local.sampling import Drawn, draw
from megarl.engines.protocol import Sampling
from megarl.samples import Floats, Integers


@dataclass(frozen=True)
class Feed:
    """The sequences that go on. All fields are [sequences], in rising order of slot."""

    slots: Integers
    tokens: Integers
    positions: Integers
    draws: Floats


class GraphedStep:
    """It computes every slot. An idle one attends to one token, and writes to the last place of its room."""

    def __init__(self, network: Network, cache: KVCache, sampling: Sampling) -> None:
        self._network, self._cache, self._sampling = network, cache, sampling
        self._shape = cache.slots, cache.room
        self._indices = torch.zeros(3, cache.slots, dtype=torch.int64, device=cache.device)
        self._draws = torch.zeros(cache.slots, dtype=torch.float64, device=cache.device)
        self._replay: Callable[[], Drawn] | None = None

    def serves(self, cache: KVCache, sampling: Sampling) -> bool:
        """A cache that has grown lies elsewhere in memory."""
        return self._shape == (cache.slots, cache.room) and self._sampling == sampling

    def __call__(self, feed: Feed) -> Drawn:
        """The result has a row for each slot, and is overwritten by the next call."""
        slots, room = self._shape
        indices, draws = np.tile([[0], [room - 1], [1]], slots), np.zeros(slots)
        indices[:, feed.slots] = feed.tokens, feed.positions, feed.positions + 1
        draws[feed.slots] = feed.draws
        self._indices.copy_(torch.from_numpy(indices))
        self._draws.copy_(torch.from_numpy(draws))
        if self._replay is None:
            with DEVICE_LOCK:
                self._replay = capture(self._step)
        return self._replay()

    def _step(self) -> Drawn:
        network, (tokens, positions, lengths) = self._network, self._indices
        logits = network.logits(network.hidden(tokens, positions, DecodeAll(self._cache, positions, lengths)))
        return draw(logits, self._sampling, self._draws)


@functools.cache
def _side_stream() -> torch.cuda.Stream:
    """Always the same, as torch 2.11 keeps a cuBLAS workspace for every stream that it has seen."""
    return torch.cuda.Stream()


def capture(step: Callable[[], Drawn]) -> Callable[[], Drawn]:
    """`step` is run twice first, which does no harm, as it writes the same keys and values each time."""
    stream = _side_stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()  # compiles kernels and makes the libraries' workspaces
        # A wait for the device would break the capture, and perhaps the stream. Here it merely raises.
        torch.cuda.set_sync_debug_mode("error")
        try:
            step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        drawn = step()

    def replay() -> Drawn:
        graph.replay()
        return drawn

    return replay
