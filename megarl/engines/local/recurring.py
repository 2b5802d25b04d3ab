"""A delta net's convolution and state in the local engine's cache: begun, continued and stepped."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from megarl.batching.forest import to_device
from megarl.batching.recurrence import Recurrence, earlier_tokens
from megarl.engines.local.cache import KVCache
from megarl.kernels.delta_rule import DeltaInputs, chunked_delta_rule, delta_rule_step_
from megarl.models.blocks.delta_net import DeltaNet
from megarl.samples import Integers


@dataclass(frozen=True)
class NetInputs:
    block: DeltaNet
    convolution: Tensor  # [channels, 1, taps]
    channels: Tensor  # [tokens, channels]
    decay: Tensor  # [tokens, heads]
    rate: Tensor  # [tokens, heads]

    def of(self, tokens: slice) -> "NetInputs":
        return replace(self, channels=self.channels[tokens], decay=self.decay[tokens], rate=self.rate[tokens])

    def scan(
        self, recurrence: Recurrence, tail: Tensor | None = None, states: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        convolved = recurrence.convolve(self.channels, self.convolution, tail)
        return recurrence.scan(
            chunked_delta_rule, convolved, self.block.split_heads, self.decay, self.rate, states
        )


class NewStates:
    """Passes over a forest of prompts, and leaves in each one's slot the state after its last token."""

    def __init__(self, cache: KVCache, parents: Integers, slots: Sequence[int], ends: Sequence[int]) -> None:
        assert cache.model.delta_net
        taps, device = cache.model.delta_net.taps, cache.device
        self._cache, self._slots = cache, to_device(np.array(slots), device)
        self._recurrence = Recurrence(parents, taps, device, kept=ends)
        self._tails = to_device(earlier_tokens(parents, np.array(ends), taps - 1), device)

    def __call__(self, layer: int, inputs: NetInputs) -> Tensor:
        output, self._cache.states[layer][self._slots] = inputs.scan(self._recurrence)
        tails = inputs.channels[self._tails.clamp(min=0)]
        self._cache.tails[layer][self._slots] = tails.masked_fill(self._tails[..., None] < 0, 0)
        return output


def continue_state(cache: KVCache, layer: int, slot: int, inputs: NetInputs) -> Tensor:
    count, tail, state = len(inputs.channels), cache.tails[layer][slot], cache.states[layer][slot : slot + 1]
    recurrence = Recurrence(np.arange(count) - 1, inputs.block.taps, cache.device, kept=[count - 1])
    output, state[:] = inputs.scan(recurrence, tail, state)
    tail.copy_(torch.cat([tail, inputs.channels])[count:])
    return output


def step_states(cache: KVCache, layer: int, slots: slice, inputs: NetInputs) -> Tensor:
    """One token for each of the slots."""
    tails = cache.tails[layer][slots]
    seen = torch.cat([tails, inputs.channels[:, None]], 1)
    tails.copy_(seen[:, 1:])
    convolved = (seen.float() * inputs.convolution[:, 0].T).sum(1).to(seen.dtype)
    query, key, value = inputs.block.split_heads(F.silu(convolved))
    return delta_rule_step_(
        DeltaInputs(query, key, value, inputs.decay, inputs.rate), cache.states[layer][slots]
    )
