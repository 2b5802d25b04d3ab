"""Calls torch's kernels for packed sequences.

`varlen_attn` needs `enable_gqa` for GQA in torch 2.13, and has no such option in 2.11. For wide heads, torch
has only a private operator, the one behind SDPA on nested tensors.
"""

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.varlen import AuxRequest, varlen_attn

WIDEST_FLASH_HEAD = 256
_CAUSAL_FROM_THE_END = 2  # the memory-efficient kernel's `custom_mask_type`

_OPTIONS: dict[str, Any] = {"return_aux": AuxRequest(lse=True)}
if "enable_gqa" in inspect.signature(varlen_attn).parameters:
    _OPTIONS["enable_gqa"] = True


def causal_varlen_attention(
    q: Tensor, k: Tensor, v: Tensor, offsets: tuple[Tensor, Tensor], longest: int, window: int | None
) -> tuple[Tensor, Tensor]:
    """Causal attention on packed sequences. With fewer queries than keys, the queries are the last tokens.

    Also returns the log-sum-exp that the kernel saved, which is [heads, tokens] unless the heads are wide.
    """
    q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
    if q.shape[2] > WIDEST_FLASH_HEAD:
        k, v = (states.repeat_interleave(q.shape[1] // states.shape[1], 1)[None] for states in (k, v))
        output, log_sum, *_ = torch.ops.aten._efficient_attention_forward(
            q[None],
            k,
            v,
            None,
            *offsets,
            longest,
            longest,
            0.0,
            _CAUSAL_FROM_THE_END,
            True,
            window_size=window,
        )
        return output[0], log_sum
    extent = (window - 1 if window else -1, 0)  # visible tokens before and after the query
    output, log_sum = varlen_attn(q, k, v, *offsets, longest, longest, window_size=extent, **_OPTIONS)
    return output, log_sum
