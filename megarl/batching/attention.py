"""Causal attention over prefix trees, at a cost that follows the number of visible query-key pairs."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from megarl.batching.flex import FlexTreeAttention
from megarl.batching.prefix_trees import PrefixTrees
from megarl.compat.varlen import causal_varlen_attention

AttentionFunction = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Takes queries, keys and values of [tokens, heads, head_dim]. Keys and values hold all CP ranks' tokens.

The layers share one function for each micro-batch and sliding window, and so its masks. With a `window`,
a token attends to at most that many tokens, itself included.
"""


def attention_for(trees: PrefixTrees, varlen: bool, window: int | None = None) -> AttentionFunction:
    if trees.branched and trees.input_ids.is_cuda:
        return FlexTreeAttention(trees, window)
    return VarlenAttention(trees, window) if varlen and not trees.branched else TreeAttention(trees, window)


class TreeAttention:
    """Runs SDPA on each branch. Masks are built lazily, since Transformer Engine's layers need none."""

    def __init__(self, trees: PrefixTrees, window: int | None = None) -> None:
        self._trees, self._window = trees, window
        self._masks: dict[int, Tensor] = {}  # [branches, 1, queries, keys], by `BranchBatch`

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        outputs = []
        for number, batch in enumerate(self._trees.batches):
            keys = batch.keys.shape[1]
            is_causal_only = batch.square and keys <= (self._window or keys)
            if not (is_causal_only or number in self._masks):
                positions = self._trees.positions[batch.queries]  # a key's index on its path is its position
                self._masks[number] = additive_mask(positions[:, None], keys, query.dtype, self._window)
            mask = self._masks.get(number)
            q, k, v = _select(query, batch.queries), _select(key, batch.keys), _select(value, batch.keys)
            if q.is_cuda and (mask is not None or q.dtype == torch.float32):  # no fused GQA in torch 2.11
                k, v = (states.repeat_interleave(q.shape[1] // states.shape[1], 1) for states in (k, v))
            output = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, enable_gqa=True)
            outputs.append(output.transpose(1, 2).flatten(0, 1))
        return torch.cat(outputs).index_select(0, self._trees.order)


class VarlenAttention:
    """FlashAttention on a flat pack (no shared prefixes), without padding or mask. Needs CUDA and bf16."""

    def __init__(self, trees: PrefixTrees, window: int | None = None) -> None:
        self._trees, self._window = trees, window

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        trees, chunks = self._trees, self._trees.chunks
        offsets = trees.boundaries, trees.boundaries
        if chunks is not None:
            key, value = key.index_select(0, chunks.keys), value.index_select(0, chunks.keys)
            offsets = chunks.query_offsets, chunks.key_offsets
        return causal_varlen_attention(query, key, value, offsets, trees.longest, self._window)


def additive_mask(positions: Tensor, keys: int, dtype: torch.dtype, window: int | None = None) -> Tensor:
    """[*positions.shape, keys] -inf for the keys after each position or before its window, and else 0."""
    key_positions = torch.arange(keys, device=positions.device)
    masked = key_positions > positions[..., None]
    if window:
        masked |= key_positions <= positions[..., None] - window
    return torch.zeros_like(masked, dtype=dtype).masked_fill_(masked, -torch.inf)


def _select(states: Tensor, indices: Tensor) -> Tensor:
    """Gathers the tokens at `indices` [branches, tokens] into [branches, heads, tokens, head_dim]."""
    return states.index_select(0, indices.flatten()).unflatten(0, indices.shape).transpose(1, 2)
