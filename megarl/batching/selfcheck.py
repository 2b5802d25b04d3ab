"""The start-up check that attention over a packed micro-batch equals attention on each sequence alone."""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from megarl.batching.attention import AttentionFunction
from megarl.batching.prefix_trees import Partition, PrefixTrees, build_prefix_trees, to_device
from megarl.kernels.selfcheck import compare_with_fp32

CHECKED_SEQUENCES = [np.r_[np.ones(300, int), np.full(n, n)] for n in (7, 150, 90)] + [np.full(40, 2)]


def check_attention(
    attention: Callable[[PrefixTrees, int | None], AttentionFunction],
    shape: tuple[int, int, int],
    dtype: torch.dtype,
    device: torch.device,
    share: bool = True,
    cp: int = 1,
    windowed: bool = False,
    with_sinks: bool = False,
) -> None:
    """Raises unless `attention` is correct for `shape`, which is (query heads, KV heads, head_dim)."""
    heads, kv_heads, head_dim = shape
    window = 150 if windowed else None
    built = [build_prefix_trees(CHECKED_SEQUENCES, share, Partition(cp, rank), device) for rank in range(cp)]
    size = len(built[0][0].input_ids)  # tokens on each CP rank
    paths = []  # each sequence's indices into all CP ranks' tokens
    for places in zip(*(places for _, places in built), strict=True):
        by_rank = [np.where(local < 0, -1, rank * size + local) for rank, local in enumerate(places)]
        paths.append(to_device(np.max(by_rank, axis=0), device))
    real = torch.cat(paths).unique()

    def packed(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None = None) -> Tensor:
        shares = zip(built, query.split(size), strict=True)
        return torch.cat([attention(trees, window)(q, key, value, sinks) for (trees, _), q in shares])[real]

    def one_by_one(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None = None) -> Tensor:
        output = torch.zeros_like(query)
        for path in paths:
            q, k, v = (state[path].transpose(0, 1)[None] for state in (query, key, value))
            visible = torch.ones(len(path), len(path), dtype=torch.bool, device=device).tril()
            visible = visible.triu(1 - window) if window else visible
            alone = F.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True)
            if sinks is not None:
                scores = q @ k.repeat_interleave(heads // kv_heads, 1).mT / head_dim**0.5
                log_sum = scores.masked_fill(~visible, -torch.inf).logsumexp(3, keepdim=True)
                alone = alone * (log_sum - sinks[:, None, None]).sigmoid()
            output[path] = alone[0].transpose(0, 1)
        return output[real]

    counts = {"query": heads, "key": kv_heads, "value": kv_heads}
    shapes = {name: (cp * size, count, head_dim) for name, count in counts.items()}
    compare_with_fp32(
        packed, one_by_one, {**shapes, **({"sinks": (heads,)} if with_sinks else {})}, dtype, device
    )
