"""Attention over prefix trees on CUDA: FlexAttention, on only the blocks that hold a visible pair."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from megarl.batching.prefix_trees import PrefixTrees

BLOCK = 128


@cache
def _compiled() -> Callable[..., Any]:
    """Compiles for all lengths at once. By default, torch would first specialise on one length."""
    return torch.compile(flex_attention, dynamic=True, fullgraph=True)


class FlexTreeAttention:
    """The `AttentionFunction` for branched prefix trees on CUDA. It does not support CP."""

    def __init__(self, trees: PrefixTrees, window: int | None = None) -> None:
        assert trees.subtree_end is not None
        self.mask = block_mask(trees.subtree_end, trees.positions, window)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None = None) -> Tensor:
        padding = (0, 0, 0, 0, 0, self.mask.seq_lengths[0] - len(query))
        q, k, v = (F.pad(x, padding).contiguous().transpose(0, 1)[None] for x in (query, key, value))
        # Lengths are padded to whole blocks, which a kernel compiled for all lengths cannot know by itself.
        options = {"IS_DIVISIBLE": True}
        attend = partial(_compiled(), q, k, v, block_mask=self.mask, enable_gqa=True, kernel_options=options)
        if sinks is None:
            output = attend()
        else:  # this kernel's log-sum-exp has a gradient
            output, extras = attend(return_aux=AuxRequest(lse=True))
            output = output * (extras.lse - sinks[:, None]).sigmoid()[..., None].to(output.dtype)
        return output[0].transpose(0, 1)[: len(query)].contiguous()


def block_mask(subtree_end: Tensor, positions: Tensor | None = None, window: int | None = None) -> BlockMask:
    """Builds the mask from each block's smallest and largest subtree end, without a tokens x tokens table.

    Padding tokens attend only to themselves. There are at least two blocks, since the compiler specialises on
    sizes of 1.
    """
    blocks = max(2, math.ceil(len(subtree_end) / BLOCK))
    ends = torch.arange(1, blocks * BLOCK + 1, dtype=torch.int32, device=subtree_end.device)
    ends[: len(subtree_end)] = subtree_end
    starts = torch.arange(blocks, device=ends.device) * BLOCK
    by_block, queries = ends.view(blocks, BLOCK), starts[:, None]
    any_visible = (starts <= queries) & (by_block.amax(1) > queries)  # [query blocks, key blocks]
    all_visible = (starts < queries) & (by_block.amin(1) >= queries + BLOCK)

    def visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (query < ends[key])

    mask_mod = visible
    if window and positions is not None:
        depths = F.pad(positions.int(), (0, len(ends) - len(positions)))
        expiries = depths + window  # the first depth from which each token is outside the window
        first, last = depths.view(blocks, BLOCK).aminmax(dim=1)
        soonest, latest = expiries.view(blocks, BLOCK).aminmax(dim=1)
        any_visible &= first[:, None] < latest
        all_visible &= last[:, None] < soonest

        def in_window(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return visible(batch, head, query, key) & (depths[query] < expiries[key])

        mask_mod = in_window

    in_part, full = _kv_blocks(any_visible & ~all_visible), _kv_blocks(all_visible)
    return BlockMask.from_kv_blocks(*in_part, *full, BLOCK_SIZE=BLOCK, mask_mod=mask_mod)


def _kv_blocks(chosen: Tensor) -> tuple[Tensor, Tensor]:
    """`BlockMask`'s format: each query block's count of chosen key blocks, and indices with those first."""
    flags = chosen[None, None].int()
    return flags.sum(-1).int(), flags.argsort(dim=-1, descending=True, stable=True).int()
