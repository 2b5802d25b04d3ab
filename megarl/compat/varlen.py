"""torch's `varlen_attn` takes fewer KV heads as they come in 2.11, and only with `enable_gqa` in 2.13."""

import inspect
from typing import Any

from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

_OPTIONS: dict[str, Any] = {}
if "enable_gqa" in inspect.signature(varlen_attn).parameters:
    _OPTIONS["enable_gqa"] = True


def causal_varlen_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_offsets: Tensor,
    key_offsets: Tensor,
    longest: int,
    window: int | None = None,
) -> Tensor:
    """Where a sequence has fewer queries than keys, they are its last tokens."""
    query, key, value = query.contiguous(), key.contiguous(), value.contiguous()
    seen = (window - 1 if window else -1, 0)  # before and after a token
    output = varlen_attn(
        query, key, value, query_offsets, key_offsets, longest, longest, window_size=seen, **_OPTIONS
    )
    assert isinstance(output, Tensor)
    return output
