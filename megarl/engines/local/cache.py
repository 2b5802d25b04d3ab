"""The local engine's cache. An episode keeps its slots through all turns: one for each request at once."""

import itertools
from collections.abc import Collection

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from megarl.models.architecture import Architecture
from megarl.models.blocks.base import RecurrentBlock, SoftmaxAttention
from megarl.samples import Integers, common_prefix

GROWTH = 1.25  # at least, so that copying costs a constant for each token
_SPARE_TOKENS = 64
_EMPTY = np.empty(0, np.int64)


class KVCache:
    def __init__(self, model: Architecture, dtype: torch.dtype, device: torch.device) -> None:
        self.model = model
        # By layer, keys and values: [2, slots, kv heads, room, head_dim]
        self.layers: dict[int, Tensor] = {}
        for number, attention in model.by_layer(SoftmaxAttention).items():
            _, kv_heads, head_dim = attention.shape(tp=1)
            self.layers[number] = torch.zeros(2, 0, kv_heads, 0, head_dim, dtype=dtype, device=device)
        # By layer, fp32 states [slots, ...] and the convolution's last inputs [slots, taps - 1, channels]
        self.states: dict[int, Tensor] = {}
        self.tails: dict[int, Tensor] = {}
        for number, block in model.by_layer(RecurrentBlock).items():
            self.states[number] = torch.zeros(0, *block.state_shape, device=device)
            self.tails[number] = torch.zeros(0, block.taps - 1, block.channels, dtype=dtype, device=device)
        # [slots, room, layers, active] Each token's experts.
        active = model.experts.active if model.experts else 0
        self.routes = torch.zeros(0, 0, len(model.layers), active, dtype=torch.int16, device=device)
        self._kv_heads = {held.shape[2] for held in self.layers.values()}
        self.dtype, self.device = dtype, device
        self._episode_in: dict[int, int] = {}  # by slot
        self._tokens: dict[int, Integers] = {}  # by slot: those whose keys and values it holds

    @property
    def slots(self) -> int:
        return self.routes.shape[0]

    @property
    def room(self) -> int:
        return self.routes.shape[1]

    def assign(self, episode: int, prompt: Integers, busy: Collection[int]) -> int:
        """The episode's idle slot that holds most of the prompt, or else the lowest that is free."""
        idle = [slot for slot, owner in self._episode_in.items() if owner == episode and slot not in busy]
        if idle:
            return max(idle, key=lambda slot: common_prefix(self._tokens.get(slot, _EMPTY), prompt))
        slot = next(slot for slot in itertools.count() if slot not in self._episode_in)
        self._episode_in[slot] = episode
        return slot

    def release(self, episodes: Collection[int]) -> None:
        for slot in [slot for slot, owner in self._episode_in.items() if owner in episodes]:
            del self._episode_in[slot]
            self._tokens.pop(slot, None)

    def take_prefix(self, slot: int, prompt: Integers) -> int:
        """How many of the prompt's tokens need no computing. The last always does, for its logits.

        The slot is about to be written, so it counts as empty until `remember`.
        """
        held = self._tokens.pop(slot, _EMPTY)
        common = common_prefix(held, prompt[:-1])
        return 0 if self.states and common < len(held) else common  # a state cannot be wound back

    def remember(self, slot: int, tokens: Integers) -> None:
        self._tokens[slot] = tokens

    def reserve(self, slots: int, tokens: int) -> None:
        if slots <= self.slots and tokens <= self.room:
            return
        slots = self.slots if slots <= self.slots else max(slots, int(GROWTH * self.slots))
        room = self.room if tokens <= self.room else max(tokens + _SPARE_TOKENS, int(GROWTH * self.room))
        for layer, states in self.layers.items():
            # Zeros, because a masked NaN would still spoil attention's sums.
            self.layers[layer] = larger = states.new_zeros(2, slots, states.shape[2], room, states.shape[4])
            larger[:, : states.shape[1], :, : states.shape[3]] = states
        if slots > self.slots:
            for by_layer in (self.states, self.tails):
                for layer, held in by_layer.items():
                    by_layer[layer] = torch.cat([held, held.new_zeros(slots - len(held), *held.shape[1:])])
        self.routes = F.pad(self.routes, (0, 0, 0, 0, 0, room - self.room, 0, slots - self.slots))

    def places(self, slots: Tensor, positions: Tensor) -> dict[int, Tensor]:
        """The rows for `write`, by a layer's number of KV heads. They are valid until the cache grows.

        `slots` and `positions` are [tokens].
        """
        places = {}
        for kv_heads in self._kv_heads:
            heads = torch.arange(2 * self.slots * kv_heads, device=self.device).view(2, self.slots, kv_heads)
            own = heads.transpose(0, 1).index_select(0, slots)
            places[kv_heads] = (own * self.room + positions[:, None, None]).flatten()
        return places

    def write(self, layer: int, places: dict[int, Tensor], key_value: Tensor) -> None:
        """`key_value` is [tokens, 2 * kv heads, head_dim], with the keys first."""
        _, heads, size = key_value.shape
        self.layers[layer].view(-1, size).index_copy_(0, places[heads // 2], key_value.reshape(-1, size))
