"""Begins, continues and steps the states of recurrent blocks in the local engine's cache."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from megarl.batching.prefix_trees import to_device
from megarl.batching.recurrence import Recurrence, earlier_tokens
from megarl.engines.local.cache import KVCache
from megarl.models.blocks.local_base import RecurrentInputs
from megarl.samples import Integers


class NewStates:
    """Passes over the prefix trees of new prompts, and leaves each prompt's last state in its slot."""

    def __init__(self, cache: KVCache, parents: Integers, slots: Sequence[int], ends: Sequence[int]) -> None:
        device, taps = cache.device, {block.taps for block in cache.model.recurrent_blocks}
        self._cache, self._slots = cache, to_device(np.array(slots), device)
        self._recurrences = {each: Recurrence(parents, each, device, kept=ends) for each in taps}
        self._tails = {n: to_device(earlier_tokens(parents, np.array(ends), n - 1), device) for n in taps}

    def __call__(self, layer: int, inputs: RecurrentInputs) -> Tensor:
        taps = inputs.convolution.shape[2]
        output, self._cache.states[layer][self._slots] = _scan(inputs, self._recurrences[taps])
        rows = self._tails[taps]
        tails = inputs.channels[rows.clamp(min=0)]
        self._cache.tails[layer][self._slots] = tails.masked_fill(rows[..., None] < 0, 0)
        return output


def continue_state(cache: KVCache, layer: int, slot: int, inputs: RecurrentInputs) -> Tensor:
    count, tail, state = len(inputs.channels), cache.tails[layer][slot], cache.states[layer][slot : slot + 1]
    recurrence = Recurrence(np.arange(count) - 1, len(tail) + 1, cache.device, kept=[count - 1])
    output, state[:] = _scan(inputs, recurrence, tail, state)
    tail.copy_(torch.cat([tail, inputs.channels])[count:])
    return output


def step_states(cache: KVCache, layer: int, slots: slice, inputs: RecurrentInputs) -> Tensor:
    """Advances each of the slots by one token."""
    tails = cache.tails[layer][slots]
    seen = torch.cat([tails, inputs.channels[:, None]], 1)
    tails.copy_(seen[:, 1:])
    convolved = (seen.float() * inputs.convolution[:, 0].T).sum(1).to(seen.dtype)
    return inputs.step(F.silu(convolved), inputs.gates, cache.states[layer][slots])


def _scan(
    inputs: RecurrentInputs, recurrence: Recurrence, tail: Tensor | None = None, states: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    convolved = recurrence.convolve(inputs.channels, inputs.convolution, tail)
    return recurrence.scan(inputs.scan, convolved, inputs.gates, states)
