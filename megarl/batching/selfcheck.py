"""Compares work on a pack with the same on each sequence alone, on the user's own device."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from megarl.batching.attention import Attention
from megarl.batching.forest import Forest, Partition, build_forest, to_device
from megarl.batching.recurrence import Recurrence
from megarl.kernels.delta_rule import DeltaRule, chunked_delta_rule
from megarl.kernels.selfcheck import compare_with_fp32

_SEQUENCES = [np.r_[np.ones(300, int), np.full(own, own)] for own in (7, 150, 90)] + [np.full(40, 2)]


def check_attention(
    attention: Callable[[Forest, int | None], Attention],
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
    built = [build_forest(_SEQUENCES, share, Partition(cp, rank), device) for rank in range(cp)]
    size = len(built[0][0].input_ids)  # on each CP rank
    paths = []  # among all CP ranks' tokens
    for places in zip(*(places for _, places in built), strict=True):
        by_rank = [np.where(own < 0, -1, rank * size + own) for rank, own in enumerate(places)]
        paths.append(to_device(np.max(by_rank, axis=0), device))
    real = torch.cat(paths).unique()

    def packed(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        shares = zip(built, query.split(size), strict=True)
        return torch.cat([attention(forest, window)(own, key, value) for (forest, _), own in shares])[real]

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


def check_delta_rule(
    rule: DeltaRule, shape: tuple[int, int, int, int], dtype: torch.dtype, device: torch.device
) -> None:
    """Raises unless `rule` agrees with its twin in a forest, where gradients also pass through states.

    `shape` has the key heads, value heads, and the dimensions of each.
    """
    key_heads, value_heads, key_dim, value_dim = shape
    parents = build_forest(_SEQUENCES, True, Partition(), device)[0].parents
    recurrence, sizes = Recurrence(parents, 1, device), [key_heads * key_dim] * 2 + [value_heads * value_dim]

    def split_heads(channels: Tensor) -> list[Tensor]:
        counts = (key_heads, key_heads, value_heads)
        return [part.unflatten(1, (n, -1)) for part, n in zip(channels.split(sizes, 1), counts, strict=True)]

    def run(each: DeltaRule, channels: Tensor, step: Tensor, rate: Tensor) -> Tensor:
        decay = -F.softplus(step.float() - 3)  # slow, so that a state matters long after a fork
        return recurrence.scan(each, channels, split_heads, decay, rate.sigmoid())[0]

    gates = (len(parents), value_heads)
    shapes = {"input": (len(parents), sum(sizes)), "decay": gates, "rate": gates}
    compare_with_fp32(partial(run, rule), partial(run, chunked_delta_rule), shapes, dtype, device)
