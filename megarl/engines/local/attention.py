"""The local engine's KV cache, plugged into transformers as an attention function."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface

from megarl.batching.attention import ForestAttention
from megarl.batching.forest import Forest, to_device
from megarl.samples import Integers

ATTENTION = "megarl"
_GROWTH = 128  # tokens of room added at a time


def _dispatch(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: None,
    attend: Callable[..., Tensor],
    **unused: Any,
) -> tuple[Tensor, None]:
    return attend(module.layer_idx, query, key, value), None


AttentionInterface.register(ATTENTION, _dispatch)


class KVCache:
    """Keys and values: [2, sequences, kv heads, room, head_dim] a layer. Prompts align on the right."""

    def __init__(self, forest: Forest, paths: list[Integers], dtype: torch.dtype) -> None:
        device = forest.input_ids.device
        self._length = max(map(len, paths))
        padded = [np.pad(path, (self._length - len(path), 0), constant_values=-1) for path in paths]
        slots = to_device(np.stack(padded), device)
        self._prompt_tokens = slots.clamp(min=0)
        self._first = (slots < 0).sum(1)  # [sequences] where each begins
        self._attend_forest = ForestAttention(forest, dtype)
        self._layers: list[Tensor] = []
        self._visible = torch.empty(0)

    def prefill(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Takes [1, heads, forest tokens, head_dim], and gives each sequence a copy of its path."""
        query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))
        self._layers.append(
            self._with_room(torch.stack([key, value])[:, self._prompt_tokens].transpose(2, 3))
        )
        return self._attend_forest(query, key, value)[None]

    def advance(self) -> Tensor:
        """Makes room for one more token of each sequence, and returns its position, [sequences, 1]."""
        if self._length == self._layers[0].shape[3]:
            self.keep(slice(None))
        self._length += 1
        columns = torch.arange(self._length, device=self._first.device)
        self._visible = columns >= self._first[:, None, None, None]
        return self._length - 1 - self._first[:, None]

    def extend(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Takes [sequences, heads, 1, head_dim]."""
        keys, values = self._layers[layer][:, :, :, : self._length]
        keys[:, :, -1:], values[:, :, -1:] = key, value
        # Heads that share a KV head act as its several queries, so the cache is read once.
        grouped = query.reshape(*key.shape[:2], -1, query.shape[-1])
        output = F.scaled_dot_product_attention(grouped, keys, values, self._visible)
        return output.reshape(len(query), 1, -1, query.shape[-1])

    def keep(self, sequences: Tensor | slice) -> None:
        self._first = self._first[sequences]
        for layer, states in enumerate(self._layers):
            self._layers[layer] = self._with_room(states[:, sequences, :, : self._length])

    def _with_room(self, states: Tensor) -> Tensor:
        larger = states.new_empty(*states.shape[:3], self._length + _GROWTH, states.shape[4])
        larger[:, :, :, : self._length] = states
        return larger
