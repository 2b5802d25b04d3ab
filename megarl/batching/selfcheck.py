"""Compares attention within a forest with flat attention on the user's own device."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from megarl.batching.forest import Partition, build_forest


def forest_problem(
    attention: Callable[..., Any], shape: tuple[int, int, int], dtype: torch.dtype, device: torch.device
) -> str | None:
    """Why `attention` cannot be trusted with this many query heads, KV heads and dimensions, if so."""
    heads, kv_heads, head_dim = shape
    sequences = [np.r_[np.ones(300, int), np.full(own, own)] for own in (7, 150, 90)] + [np.full(40, 2)]
    forest, paths = build_forest(sequences, True, Partition(), device)
    generator = torch.Generator().manual_seed(0)
    *inputs, slope = (
        torch.randn(forest.size, count, head_dim, generator=generator).to(device, dtype)
        for count in (heads, kv_heads, kv_heads, heads)
    )

    def results(attend: Callable[..., Tensor], precision: torch.dtype) -> list[Tensor]:
        leaves = [states.to(precision).detach().requires_grad_() for states in inputs]
        output = attend(*leaves)
        return [output.detach(), *torch.autograd.grad(output, leaves, slope.to(precision))]

    def one_by_one(*states: Tensor) -> Tensor:
        output = torch.zeros_like(states[0])
        for path in (torch.tensor(path, device=device) for path in paths):
            q, k, v = (each[path].transpose(0, 1)[None] for each in states)
            output[path] = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)[
                0
            ].transpose(0, 1)
        return output

    try:
        actual = results(attention(forest, dtype), dtype)
    except Exception as error:  # the compiler's errors share no base class
        return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
    names = ("output", "query gradient", "key gradient", "value gradient")
    for name, found, expected in zip(names, actual, results(one_by_one, torch.float32), strict=True):
        difference = float((found.float() - expected).norm() / expected.norm())
        if not difference < max(1e-4, 2 * torch.finfo(dtype).eps):
            return f"its {name} is off by {difference:.1e}"
    return None
