"""The local engine's KV cache."""

import itertools
from collections.abc import Collection

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from megarl.models.architecture import Architecture
from megarl.models.blocks.base import RecurrentBlock, SoftmaxAttention
from megarl.samples import Integers, common_prefix

GROWTH = 1.25  # the smallest factor by which the cache grows, so that copying is amortised
_SPARE_TOKENS = 64
_EMPTY = np.empty(0, np.int64)


class KVCache:
    """Keys, values, recurrent states and routes, in slots of one sequence each. It grows as needed.

    An episode keeps its slots through all its turns, and has one for each of its concurrent requests.
    """

    def __init__(self, model: Architecture, dtype: torch.dtype, device: torch.device) -> None:
        self.model = model
        # By layer, keys and values: [2, slots, kv heads, max_tokens, head_dim]
        self.layers: dict[int, Tensor] = {}
        for number, attention in model.by_layer(SoftmaxAttention).items():
            _, kv_heads, head_dim = attention.shape(tp=1)
            if attention.keys_from is None:
                self.layers[number] = torch.zeros(2, 0, kv_heads, 0, head_dim, dtype=dtype, device=device)
        # By layer, fp32 states [slots, ...] and the convolution's last inputs [slots, taps - 1, channels]
        self.states: dict[int, Tensor] = {}
        self.tails: dict[int, Tensor] = {}
        for number, block in model.by_layer(RecurrentBlock).items():
            self.states[number] = torch.zeros(0, *block.state_shape, device=device)
            self.tails[number] = torch.zeros(0, block.taps - 1, block.channels, dtype=dtype, device=device)
        # Each token's experts: [slots, max_tokens, layers, active]
        active = model.experts.active if model.experts else 0
        self.routes = torch.zeros(0, 0, len(model.layers), active, dtype=torch.int16, device=device)
        self._kv_heads = {cached.shape[2] for cached in self.layers.values()}
        self.dtype, self.device = dtype, device
        self._slot_episodes: dict[int, int] = {}  # the episode that owns each slot
        self._tokens: dict[int, Integers] = {}  # the tokens that each slot has cached

    @property
    def slots(self) -> int:
        return self.routes.shape[0]

    @property
    def max_tokens(self) -> int:
        return self.routes.shape[1]

    def assign(self, episode: int, prompt: Integers, busy: Collection[int]) -> int:
        """Picks the episode's idle slot with the longest cached prefix, or else the lowest free slot."""
        idle = [slot for slot, owner in self._slot_episodes.items() if owner == episode and slot not in busy]
        if idle:
            return max(idle, key=lambda slot: common_prefix(self._tokens.get(slot, _EMPTY), prompt))
        slot = next(slot for slot in itertools.count() if slot not in self._slot_episodes)
        self._slot_episodes[slot] = episode
        return slot

    def release(self, episodes: Collection[int]) -> None:
        for slot in [slot for slot, owner in self._slot_episodes.items() if owner in episodes]:
            del self._slot_episodes[slot]
            self._tokens.pop(slot, None)

    def take_prefix(self, slot: int, prompt: Integers) -> int:
        """Counts the prompt's cached tokens, but never the last, whose logits are needed.

        The slot is about to be overwritten, so it counts as empty until `set_tokens`.
        """
        cached = self._tokens.pop(slot, _EMPTY)
        common = common_prefix(cached, prompt[:-1])
        return 0 if self.states and common < len(cached) else common  # recurrent states cannot rewind

    def set_tokens(self, slot: int, tokens: Integers) -> None:
        self._tokens[slot] = tokens

    def reserve(self, slots: int, tokens: int) -> None:
        if slots <= self.slots and tokens <= self.max_tokens:
            return
        slots = self.slots if slots <= self.slots else max(slots, int(GROWTH * self.slots))
        length = self.max_tokens
        if tokens > length:
            length = max(tokens + _SPARE_TOKENS, int(GROWTH * length))
        for layer, old in self.layers.items():
            # Zeros, because a masked NaN would still spoil attention's sums.
            self.layers[layer] = larger = old.new_zeros(2, slots, old.shape[2], length, old.shape[4])
            larger[:, : old.shape[1], :, : old.shape[3]] = old
        if slots > self.slots:
            for by_layer in (self.states, self.tails):
                for layer, old in by_layer.items():
                    by_layer[layer] = torch.cat([old, old.new_zeros(slots - len(old), *old.shape[1:])])
        self.routes = F.pad(self.routes, (0, 0, 0, 0, 0, length - self.max_tokens, 0, slots - self.slots))

    def rows_for(self, slots: Tensor, positions: Tensor) -> dict[int, Tensor]:
        """The rows to `write` for these [tokens], by number of KV heads. Valid until the cache grows."""
        rows = {}
        for kv_heads in self._kv_heads:
            heads = torch.arange(2 * self.slots * kv_heads, device=self.device).view(2, self.slots, kv_heads)
            slot_heads = heads.transpose(0, 1).index_select(0, slots)
            rows[kv_heads] = (slot_heads * self.max_tokens + positions[:, None, None]).flatten()
        return rows

    def write(self, layer: int, rows: dict[int, Tensor], key_value: Tensor) -> None:
        """`key_value` is [tokens, 2 * kv heads, head_dim], with the keys first."""
        _, heads, size = key_value.shape
        self.layers[layer].view(-1, size).index_copy_(0, rows[heads // 2], key_value.reshape(-1, size))
