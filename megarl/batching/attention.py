"""Causal attention within a forest, at the cost of the pairs that are visible."""

import torch
import torch.nn.functional as F
from torch import Tensor

from megarl.batching.flex import FlexForestAttention
from megarl.batching.forest import BranchBatch, Forest


def attention_for(forest: Forest, dtype: torch.dtype) -> "ForestAttention | FlexForestAttention":
    sparse = forest.branched and forest.input_ids.is_cuda
    return FlexForestAttention(forest, dtype) if sparse else ForestAttention(forest, dtype)


class ForestAttention:
    """Runs SDPA on each branch. Made once for a micro-batch, so that all layers share its masks."""

    def __init__(self, forest: Forest, dtype: torch.dtype) -> None:
        self._forest = forest
        self._masks = [None if batch.square else self._mask(batch, dtype) for batch in forest.batches]

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """All are [tokens, heads, head_dim]; `key` and `value` hold the tokens of every CP rank."""
        outputs = []
        for batch, mask in zip(self._forest.batches, self._masks, strict=True):
            q, k, v = _pick(query, batch.queries), _pick(key, batch.keys), _pick(value, batch.keys)
            if q.is_cuda and (mask is not None or q.dtype == torch.float32):  # no fused GQA in torch 2.11
                k, v = (each.repeat_interleave(q.shape[1] // each.shape[1], 1) for each in (k, v))
            output = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, enable_gqa=True)
            outputs.append(output.transpose(1, 2).flatten(0, 1))
        return torch.cat(outputs).index_select(0, self._forest.order)

    def _mask(self, batch: BranchBatch, dtype: torch.dtype) -> Tensor:
        """[branches, 1, queries, keys], additive. A key's index on its path is its position."""
        positions = self._forest.positions[batch.queries]
        unseen = torch.arange(batch.keys.shape[1], device=positions.device) > positions[:, None, :, None]
        return torch.zeros_like(unseen, dtype=dtype).masked_fill_(unseen, -torch.inf)


def _pick(states: Tensor, indices: Tensor) -> Tensor:
    """[branches, heads, tokens, head_dim]"""
    return states.index_select(0, indices.flatten()).unflatten(0, indices.shape).transpose(1, 2)
