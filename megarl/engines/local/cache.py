"""The local engine's KV cache. An episode keeps one slot through all its turns, and never moves."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from megarl.models.architecture import Architecture
from megarl.samples import Integers, common_prefix

_SPARE_TOKENS = 64


class KVCache:
    def __init__(self, model: Architecture, dtype: torch.dtype, device: torch.device) -> None:
        empty = torch.zeros(0, model.kv_heads, 0, model.head_dim, dtype=dtype, device=device)
        self.keys = [empty] * model.layers  # each [slots, kv heads, room, head_dim]
        self.values = [empty] * model.layers
        self.dtype, self.device = dtype, device
        self._slot_of: dict[int, int] = {}  # by episode
        self._tokens: dict[int, Integers] = {}  # by episode: those whose keys and values its slot holds

    @property
    def slots(self) -> int:
        return self.keys[0].shape[0]

    @property
    def room(self) -> int:
        return self.keys[0].shape[2]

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
        """Grows by a quarter at least, so that copying costs a constant for each token."""
        if slots <= self.slots and tokens <= self.room:
            return
        slots = max(slots, self.slots)
        room = self.room if tokens <= self.room else max(tokens, self.room * 5 // 4) + _SPARE_TOKENS
        for layers in (self.keys, self.values):
            for layer, states in enumerate(layers):
                # Zeros, because a masked NaN would still spoil attention's sums.
                layers[layer] = larger = states.new_zeros(slots, states.shape[1], room, states.shape[3])
                larger[: len(states), :, : states.shape[2]] = states

    def write(self, layer: int, slots: Tensor, positions: Tensor, key: Tensor, value: Tensor) -> None:
        """`slots` and `positions` are [tokens]; the others are [tokens, kv heads, head_dim]."""
        self.keys[layer][slots, :, positions] = key
        self.values[layer][slots, :, positions] = value
