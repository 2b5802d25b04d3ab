"""Causal attention over prefix trees, at a cost that follows the number of visible query-key pairs."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from megarl.batching.flex import FlexTreeAttention
from megarl.batching.prefix_trees import PrefixTrees
from megarl.batching.sinks import AddSinks, attend_with_sinks
from megarl.compat.varlen import WIDEST_FLASH_HEAD, causal_varlen_attention

AttentionFunction = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]
"""Takes queries, keys and values of [tokens, heads, head_dim], and any sinks [heads].

Keys and values hold all CP ranks' tokens. The layers share one function for each micro-batch and sliding
window, and so its masks. With a `window`, a token attends to at most that many tokens, itself included.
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

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None = None) -> Tensor:
        outputs = []
        for number, batch in enumerate(self._trees.batches):
            keys = batch.keys.shape[1]
            is_causal_only = batch.square and keys <= (self._window or keys)
            if not (is_causal_only or number in self._masks):
                positions = self._trees.positions[batch.queries]  # a key's index on its path is its position
                self._masks[number] = additive_mask(positions[:, None], keys, query.dtype, self._window)
            mask = self._masks.get(number)
            q, k, v = _select(query, batch.queries), _select(key, batch.keys), _select(value, batch.keys)
            suits_flash = (
                mask is None and sinks is None and q.itemsize == 2 and q.shape[3] <= WIDEST_FLASH_HEAD
            )
            if q.is_cuda and not suits_flash:  # torch 2.11 has no other fused kernel for GQA
                k, v = (states.repeat_interleave(q.shape[1] // states.shape[1], 1) for states in (k, v))
            output = dot_product_attention(q, k, v, mask, None if sinks is None else sinks[:, None])
            outputs.append(output.transpose(1, 2).flatten(0, 1))
        return torch.cat(outputs).index_select(0, self._trees.order)


class VarlenAttention:
    """FlashAttention on a flat pack (no shared prefixes), without padding or mask. Needs CUDA and bf16."""

    def __init__(self, trees: PrefixTrees, window: int | None = None) -> None:
        self._trees, self._window = trees, window

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None = None) -> Tensor:
        trees, chunks = self._trees, self._trees.chunks
        offsets = trees.boundaries, trees.boundaries
        if chunks is not None:
            key, value = key.index_select(0, chunks.keys), value.index_select(0, chunks.keys)
            offsets = chunks.query_offsets, chunks.key_offsets
        output, log_sum = causal_varlen_attention(query, key, value, offsets, trees.longest, self._window)
        return output if sinks is None else AddSinks.apply(output, log_sum.T, sinks)


def dot_product_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, sinks: Tensor | None
) -> Tensor:
    """As `attend_with_sinks`, with or without them."""
    if sinks is not None:
        return attend_with_sinks(query, key, value, mask, sinks)
    is_grouped = key.shape[1] < query.shape[1]
    return F.scaled_dot_product_attention(
        query, key, value, mask, is_causal=mask is None, enable_gqa=is_grouped
    )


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
