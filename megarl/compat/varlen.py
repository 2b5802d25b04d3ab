"""Calls torch's `varlen_attn`, which needs `enable_gqa` for GQA in 2.13 and has no such option in 2.11."""

import inspect
from typing import Any

from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

_OPTIONS: dict[str, Any] = {}
if "enable_gqa" in inspect.signature(varlen_attn).parameters:
    _OPTIONS["enable_gqa"] = True


def causal_varlen_attention(
    q: Tensor, k: Tensor, v: Tensor, offsets: tuple[Tensor, Tensor], longest: int, window: int | None
) -> Tensor:
    """Causal attention on packed sequences. With fewer queries than keys, the queries are the last tokens."""
    q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
    extent = (window - 1 if window else -1, 0)  # visible tokens before and after the query
    output = varlen_attn(q, k, v, *offsets, longest, longest, window_size=extent, **_OPTIONS)
    assert isinstance(output, Tensor)
    return output
