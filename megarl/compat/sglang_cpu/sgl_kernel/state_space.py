"""Mamba-2's scans, for which SGLang has only Triton kernels. It dictates the arguments and their shapes.

A state is [heads, head_dim, state_size]. Both functions write their outputs into `out`.
"""

from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def _advance(state: Tensor, x: Tensor, step: Tensor, rate: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """One token, in place on `state`. `step` is [..., heads, 1 or head_dim], and `b` and `c` are by group."""
    b, c = (each.float().repeat_interleave(x.shape[-2] // each.shape[-2], -2) for each in (b, c))
    state *= (step[..., None] * rate).exp()
    state += (step * x)[..., None] * b[..., None, :]
    return (state @ c[..., None]).squeeze(-1)


def prefill(
    x: Tensor,
    dt: Tensor,
    rate: Tensor,
    b: Tensor,
    c: Tensor,
    *,
    D: Tensor,
    dt_bias: Tensor,
    cu_seqlens: Tensor,
    initial_states: Tensor | None,
    out: Tensor,
    state_dtype: torch.dtype,
    **unused: Any,
) -> tuple[None, Tensor, None]:
    """A token at a time, over [1, tokens, ...]. The states between chunks, unused on CPU, are None."""
    steps, spans = F.softplus(dt[0].float() + dt_bias)[..., None], list(pairwise(cu_seqlens.tolist()))
    states = torch.zeros(len(spans), *x.shape[2:], b.shape[-1])
    states += 0 if initial_states is None else initial_states
    for state, span in zip(states, spans, strict=True):
        for at in range(*span):
            recalled = _advance(state, x[0, at], steps[at], rate[:, None, None], b[0, at], c[0, at])
            out[0, at] = recalled + D[:, None] * x[0, at]
    return None, states.to(state_dtype), None


def decode(
    pool: Tensor,
    x: Tensor,
    dt: Tensor,
    rate: Tensor,
    b: Tensor,
    c: Tensor,
    skip: Tensor,
    *,
    dt_bias: Tensor,
    state_batch_indices: Tensor,
    out: Tensor,
    **unused: Any,
) -> None:
    """One token for each request, on its slot of the `pool`."""
    states = pool[state_batch_indices].float()
    out.copy_(_advance(states, x, F.softplus(dt.float() + dt_bias), rate, b, c) + skip * x)
    pool[state_batch_indices] = states.to(pool.dtype)
