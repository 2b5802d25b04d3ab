"""Attention within a forest on CUDA: FlexAttention, over only the blocks that hold a visible pair."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from megarl.batching.prefix_trees import PrefixTrees

BLOCK = 128


@cache
def _compiled() -> Callable[..., Any]:
    """For all lengths at once, where the default would first specialise on one."""
    return torch.compile(flex_attention, dynamic=True, fullgraph=True)


class FlexTreeAttention:
    """Made once for a micro-batch, like `TreeAttention`. It does not do context parallelism."""

    def __init__(self, trees: PrefixTrees, window: int | None = None) -> None:
        assert trees.subtree_end is not None
        self.mask = block_mask(trees.subtree_end, trees.positions, window)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """All are [tokens, heads, head_dim]."""
        padding = (0, 0, 0, 0, 0, self.mask.seq_lengths[0] - len(query))
        q, k, v = (
            F.pad(states, padding).contiguous().transpose(0, 1)[None] for states in (query, key, value)
        )
        # Lengths are padded to whole blocks, which a kernel compiled for all lengths cannot know by itself.
        options = {"IS_DIVISIBLE": True}
        output = _compiled()(q, k, v, block_mask=self.mask, enable_gqa=True, kernel_options=options)
        return output[0].transpose(0, 1)[: len(query)].contiguous()


def block_mask(subtree_end: Tensor, positions: Tensor | None = None, window: int | None = None) -> BlockMask:
    """From each block's extreme ends, so that no table of token pairs is ever made.

    Padding tokens see only themselves. There are at least two blocks, since the compiler
    specialises on sizes of 1.
    """
    blocks = max(2, -(-len(subtree_end) // BLOCK))
    ends = torch.arange(1, blocks * BLOCK + 1, dtype=torch.int32, device=subtree_end.device)
    ends[: len(subtree_end)] = subtree_end
    starts = torch.arange(blocks, device=ends.device) * BLOCK
    by_block, queries = ends.view(blocks, BLOCK), starts[:, None]
    some = (starts <= queries) & (by_block.amax(1) > queries)  # [query blocks, key blocks]
    every = (starts < queries) & (by_block.amin(1) >= queries + BLOCK)

    def visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (query < ends[key])

    rule = visible
    if window and positions is not None:
        depths = F.pad(positions.int(), (0, len(ends) - len(positions)))
        expiries = depths + window  # the first depth that no longer sees each token
        (first, last), (soonest, latest) = (
            each.view(blocks, BLOCK).aminmax(dim=1) for each in (depths, expiries)
        )
        some &= first[:, None] < latest
        every &= last[:, None] < soonest

        def in_window(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return visible(batch, head, query, key) & (depths[query] < expiries[key])

        rule = in_window

    partial, full = _listed(some & ~every), _listed(every)
    return BlockMask.from_kv_blocks(*partial, *full, BLOCK_SIZE=BLOCK, mask_mod=rule)


def _listed(chosen: Tensor) -> tuple[Tensor, Tensor]:
    """Each query block's count of chosen key blocks, and their numbers first among all."""
    flags = chosen[None, None].int()
    return flags.sum(-1).int(), flags.argsort(dim=-1, descending=True, stable=True).int()
