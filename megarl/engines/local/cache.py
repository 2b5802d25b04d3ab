"""The local engine's KV cache. An episode keeps one slot through all its turns, and never moves."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from megarl.models.architecture import Architecture
from megarl.samples import Integers, common_prefix

GROWTH = 1.25  # at least, so that copying costs a constant for each token
_SPARE_TOKENS = 64


class KVCache:
    def __init__(self, model: Architecture, dtype: torch.dtype, device: torch.device) -> None:
        _, kv_heads, head_dim = model.attention.shape(tp=1)
        empty = torch.zeros(2, 0, kv_heads, 0, head_dim, dtype=dtype, device=device)
        self.layers = [empty] * len(model.layers)  # keys and values: [2, slots, kv heads, room, head_dim]
        self.dtype, self.device = dtype, device
        self._slot_of: dict[int, int] = {}  # by episode
        self._tokens: dict[int, Integers] = {}  # by episode: those whose keys and values its slot holds

    @property
    def slots(self) -> int:
        return self.layers[0].shape[1]

    @property
    def room(self) -> int:
        return self.layers[0].shape[3]

    def assign(self, episodes: Sequence[int]) -> list[int]:
        """A slot for each. Any other episode has ended, so its slot is free."""
        self._slot_of = {episode: self._slot_of[episode] for episode in episodes if episode in self._slot_of}
        self._tokens = {episode: self._tokens[episode] for episode in episodes if episode in self._tokens}
        free = iter(sorted(set(range(len(episodes))) - set(self._slot_of.values())))
        for episode in episodes:
            if episode not in self._slot_of:
                self._slot_of[episode] = next(free)
        return [self._slot_of[episode] for episode in episodes]

    def take_prefix(self, episode: int, prompt: Integers) -> int:
        """How many of the prompt's tokens need no computing. The last always does, for its logits.

        The slot is about to be written, so it counts as empty until `remember`.
        """
        return common_prefix(self._tokens.pop(episode, np.empty(0, np.int64)), prompt[:-1])

    def remember(self, episode: int, tokens: Integers) -> None:
        self._tokens[episode] = tokens

    def reserve(self, slots: int, tokens: int) -> None:
        if slots <= self.slots and tokens <= self.room:
            return
        slots = max(slots, self.slots)
        room = self.room if tokens <= self.room else max(tokens + _SPARE_TOKENS, int(GROWTH * self.room))
        for layer, states in enumerate(self.layers):
            # Zeros, because a masked NaN would still spoil attention's sums.
            self.layers[layer] = larger = states.new_zeros(2, slots, states.shape[2], room, states.shape[4])
            larger[:, : states.shape[1], :, : states.shape[3]] = states

    def places(self, slots: Tensor, positions: Tensor) -> Tensor:
        """For `write`, from `slots` and `positions` of [tokens]. They hold until the cache grows."""
        kv_heads = self.layers[0].shape[2]
        heads = torch.arange(2 * self.slots * kv_heads, device=self.device).view(2, self.slots, kv_heads)
        own = heads.transpose(0, 1).index_select(0, slots)
        return (own * self.room + positions[:, None, None]).flatten()

    def write(self, layer: int, places: Tensor, key_value: Tensor) -> None:
        """`key_value` is [tokens, 2 * kv heads, head_dim], with the keys first."""
        size = key_value.shape[2]
        self.layers[layer].view(-1, size).index_copy_(0, places, key_value.reshape(-1, size))
