"""Compares work on a pack with the same on each sequence alone, on the user's own device."""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from megarl.batching.attention import AttentionFunction
from megarl.batching.prefix_trees import Partition, PrefixTrees, build_prefix_trees, to_device
from megarl.kernels.selfcheck import compare_with_fp32

CHECKED_SEQUENCES = [np.r_[np.ones(300, int), np.full(own, own)] for own in (7, 150, 90)] + [np.full(40, 2)]


def check_attention(
    attention: Callable[[PrefixTrees, int | None], AttentionFunction],
    shape: tuple[int, int, int],
    dtype: torch.dtype,
    device: torch.device,
    share: bool = True,
    cp: int = 1,
    windowed: bool = False,
) -> None:
    """Raises unless `attention` is right for this many query heads, KV heads and dimensions."""
    heads, kv_heads, head_dim = shape
    window = 150 if windowed else None
    built = [build_prefix_trees(CHECKED_SEQUENCES, share, Partition(cp, rank), device) for rank in range(cp)]
    size = len(built[0][0].input_ids)  # on each CP rank
    paths = []  # among all CP ranks' tokens
    for places in zip(*(places for _, places in built), strict=True):
        by_rank = [np.where(own < 0, -1, rank * size + own) for rank, own in enumerate(places)]
        paths.append(to_device(np.max(by_rank, axis=0), device))
    real = torch.cat(paths).unique()

    def packed(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        shares = zip(built, query.split(size), strict=True)
        return torch.cat([attention(trees, window)(own, key, value) for (trees, _), own in shares])[real]

    def one_by_one(*states: Tensor) -> Tensor:
        output = torch.zeros_like(states[0])
        for path in paths:
            q, k, v = (each[path].transpose(0, 1)[None] for each in states)
            seen = torch.ones(len(path), len(path), dtype=torch.bool, device=device).tril()
            seen = seen.triu(1 - window) if window else seen
            alone = F.scaled_dot_product_attention(q, k, v, seen, enable_gqa=True)
            output[path] = alone[0].transpose(0, 1)
        return output[real]

    counts = {"query": heads, "key": kv_heads, "value": kv_heads}
    shapes = {name: (cp * size, count, head_dim) for name, count in counts.items()}
    compare_with_fp32(packed, one_by_one, shapes, dtype, device)
