"""Causal attention within a forest, at the cost of the pairs that are visible."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from megarl.batching.flex import FlexTreeAttention
from megarl.batching.prefix_trees import PrefixTrees
from megarl.compat.varlen import causal_varlen_attention

AttentionFunction = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Takes queries, keys and values of [tokens, heads, head_dim]; the last two hold every CP rank's tokens.

One is made for each micro-batch and window, so that layers share its masks. With a `window`, a token sees
no more than that many, itself included.
"""


def attention_for(trees: PrefixTrees, varlen: bool, window: int | None = None) -> AttentionFunction:
    if trees.branched and trees.input_ids.is_cuda:
        return FlexTreeAttention(trees, window)
    return VarlenAttention(trees, window) if varlen and not trees.branched else TreeAttention(trees, window)


class TreeAttention:
    """Runs SDPA on each branch. Masks are made on first use, as Transformer Engine never makes one."""

    def __init__(self, trees: PrefixTrees, window: int | None = None) -> None:
        self._trees, self._window = trees, window
        self._masks: dict[int, Tensor] = {}  # [branches, 1, queries, keys], by batch

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        outputs = []
        for number, batch in enumerate(self._trees.batches):
            keys = batch.keys.shape[1]
            is_plain = batch.square and keys <= (self._window or keys)
            if not (is_plain or number in self._masks):
                positions = self._trees.positions[batch.queries]  # a key's index on its path is its position
                self._masks[number] = additive_mask(positions[:, None], keys, query.dtype, self._window)
            mask = self._masks.get(number)
            q, k, v = _pick(query, batch.queries), _pick(key, batch.keys), _pick(value, batch.keys)
            if q.is_cuda and (mask is not None or q.dtype == torch.float32):  # no fused GQA in torch 2.11
                k, v = (each.repeat_interleave(q.shape[1] // each.shape[1], 1) for each in (k, v))
            output = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, enable_gqa=True)
            outputs.append(output.transpose(1, 2).flatten(0, 1))
        return torch.cat(outputs).index_select(0, self._trees.order)


class VarlenAttention:
    """FlashAttention on a flat pack, with no padding and no mask. It needs CUDA and bf16."""

    def __init__(self, trees: PrefixTrees, window: int | None = None) -> None:
        self._trees, self._window = trees, window

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        trees, chunks = self._trees, self._trees.chunks
        if chunks is None:
            offsets = trees.boundaries, trees.boundaries
            return causal_varlen_attention(query, key, value, *offsets, trees.longest, self._window)
        key, value = key.index_select(0, chunks.keys), value.index_select(0, chunks.keys)
        offsets = chunks.query_offsets, chunks.key_offsets
        return causal_varlen_attention(query, key, value, *offsets, trees.longest, self._window)


def additive_mask(positions: Tensor, keys: int, dtype: torch.dtype, window: int | None = None) -> Tensor:
    """[*positions.shape, keys] It hides the keys beyond each position, and those before its window."""
    places = torch.arange(keys, device=positions.device)
    unseen = places > positions[..., None]
    if window:
        unseen |= places <= positions[..., None] - window
    return torch.zeros_like(unseen, dtype=dtype).masked_fill_(unseen, -torch.inf)


def _pick(states: Tensor, indices: Tensor) -> Tensor:
    """[branches, heads, tokens, head_dim]"""
    return states.index_select(0, indices.flatten()).unflatten(0, indices.shape).transpose(1, 2)
