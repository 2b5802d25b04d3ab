"""The gated delta net of Qwen3.5's linear attention layers.

SGLang dictates this module's name, the names that end in `_cpu`, and the arguments that it passes by keyword.
It keeps each request's state in one slot of two pools, which these functions update in place:
`conv_states` is [slots, channels, width - 1] and the recurrent pool is [slots, value heads, value, key].
"""

from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

_L2_EPS = 1e-6


def split_projections(
    qkvz: Tensor, ba: Tensor, key_heads: int, value_heads: int, key_dim: int, value_dim: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The convolution's input, the output gate [tokens, value heads, value], and the inputs of `gates`."""
    values = value_heads * value_dim
    qkv, z = qkvz.split([2 * key_heads * key_dim + values, values], dim=-1)
    b, a = ba.chunk(2, dim=-1)
    return qkv, z.unflatten(-1, (value_heads, value_dim)), b, a


def _convolve(window: Tensor, weight: Tensor, bias: Tensor | None, activation: str) -> Tensor:
    """Causal convolution and SiLU: [..., channels, width - 1 + tokens] to [..., channels, tokens]."""
    if activation not in ("silu", "swish"):
        raise NotImplementedError(f"the gated delta net's convolution has no {activation} on this CPU")
    output = (window.float().unfold(-1, weight.shape[-1], 1) * weight[:, None]).sum(-1)
    if bias is not None:
        output += bias[:, None]
    return F.silu(output).to(window.dtype)


def causal_conv1d_fn_cpu(
    inputs: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    *,
    activation: str,
    conv_states: Tensor,
    has_initial_state: Tensor | None,
    cache_indices: Tensor,
    query_start_loc: Tensor,
    seq_lens_cpu: Sequence[int],
) -> Tensor:
    """Prefill. `inputs` is [channels, tokens], one request after another."""
    output = torch.zeros_like(inputs)
    for request, (start, end) in enumerate(pairwise(query_start_loc.tolist())):
        state = conv_states[int(cache_indices[request])]
        if has_initial_state is None or not has_initial_state[request]:
            state.zero_()
        window = torch.cat([state.to(inputs.dtype), inputs[:, start:end]], dim=-1)
        output[:, start:end] = _convolve(window, weight, bias, activation)
        state.copy_(window[:, end - start :])
    return output


def causal_conv1d_update_cpu(
    inputs: Tensor,
    conv_states: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str,
    *,
    conv_state_indices: Tensor,
) -> Tensor:
    """Decode. `inputs` is [requests, channels]."""
    window = torch.cat([conv_states[conv_state_indices].to(inputs.dtype), inputs[..., None]], dim=-1)
    conv_states[conv_state_indices] = window[..., 1:].to(conv_states.dtype)
    return _convolve(window, weight, bias, activation).squeeze(-1)


def gates(
    log_rate: Tensor, a: Tensor, b: Tensor, dt_bias: Tensor, beta: float = 1.0, threshold: float = 20.0
) -> tuple[Tensor, Tensor]:
    """The logarithm of the state's decay, and the strength of the write: each [1, tokens, value heads]."""
    log_decay = -log_rate.float().exp() * F.softplus(a.float() + dt_bias, beta, threshold)
    return log_decay[None], b.float().sigmoid()[None]


def _per_value_head(q: Tensor, k: Tensor, value_heads: int, normalize: bool) -> tuple[Tensor, Tensor]:
    """Repeats `q` and `k` [1, tokens, key heads, key] to [tokens, value heads, key], and scales `q`."""
    both = torch.cat([q, k]).float()
    if normalize:
        both = both * (both.square().sum(-1, keepdim=True) + _L2_EPS).rsqrt()
    query, key = both.repeat_interleave(value_heads // k.shape[-2], dim=-2)
    return query * k.shape[-1] ** -0.5, key


def _advance(
    state: Tensor, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, strength: Tensor
) -> Tensor:
    """One token of the gated delta rule (Yang et al., 2024), in place on `state` [..., value, key].

    S <- decay * S;  S <- S + strength * (value - S key) key^T;  the output is S query.
    """
    state *= log_decay.exp()[..., None, None]
    error = value.float()[..., None] - state @ key[..., None]
    state += strength[..., None, None] * error * key[..., None, :]
    return (state @ query[..., None]).squeeze(-1)


def chunk_gated_delta_rule_cpu(
    *,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor,
    initial_state_indices: Tensor,
    cu_seqlens: Tensor,
    head_first: bool,
    use_qk_l2norm_in_kernel: bool,
) -> tuple[Tensor, None, None]:
    """Prefill, a token at a time. The states between chunks, which SGLang does not use on CPU, are None."""
    assert not head_first
    query, key = _per_value_head(q, k, v.shape[-2], use_qk_l2norm_in_kernel)
    output = v.new_zeros(v.shape)
    for slot, (start, end) in zip(initial_state_indices.tolist(), pairwise(cu_seqlens.tolist()), strict=True):
        state = initial_state[slot].float()
        for at in range(start, end):
            output[0, at] = _advance(state, query[at], key[at], v[0, at], g[0, at], beta[0, at])
        initial_state[slot] = state
    return output, None, None


def delta_rule_step(
    *,
    A_log: Tensor,
    dt_bias: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    initial_state_source: Tensor,
    initial_state_indices: Tensor,
    cu_seqlens: Tensor,
    use_qk_l2norm_in_kernel: bool,
    softplus_beta: float,
    softplus_threshold: float,
) -> Tensor:
    """Decode, one token for each request. `v` and the result are [1, requests, value heads, value]."""
    query, key = _per_value_head(q, k, v.shape[-2], use_qk_l2norm_in_kernel)
    log_decay, strength = gates(A_log, a, b, dt_bias, softplus_beta, softplus_threshold)
    states = initial_state_source[initial_state_indices].float()
    output = _advance(states, query, key, v[0], log_decay[0], strength[0])
    initial_state_source[initial_state_indices] = states.to(initial_state_source.dtype)
    return output[None].to(v.dtype)
