"""Gemma 4's fused norms and its routing."""

import torch.nn.functional as F
from torch import Tensor


def _norm(states: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    return F.rms_norm(states, states.shape[-1:], weight, eps)


def normalize_heads(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    query_weight: Tensor,
    key_weight: Tensor | None,
    num_q_heads: int,
    num_kv_heads: int,
    head_dim: int,
    eps: float,
) -> None:
    for states, weight in ((query, query_weight), (key, key_weight), (value, None)):
        if states is not None:
            states.copy_(_norm(states.unflatten(1, (-1, head_dim)), weight, eps).flatten(1))


def end_layer(output: Tensor, weight: Tensor, residual: Tensor, scale: Tensor, eps: float) -> Tensor:
    return (residual + _norm(output, weight, eps)) * scale.to(output.dtype)


def end_layer_with_experts(
    dense: Tensor,
    of_dense: Tensor,
    routed: Tensor,
    of_routed: Tensor,
    of_sum: Tensor,
    residual: Tensor,
    scale: Tensor,
    *eps: float,
) -> Tensor:
    both = _norm(dense, of_dense, eps[0]) + _norm(routed, of_routed, eps[1])
    return end_layer(both, of_sum, residual, scale, eps[2])


def route(logits: Tensor, expert_scales: Tensor, active: int) -> tuple[Tensor, Tensor]:
    return weigh(*logits.topk(active), expert_scales)


def weigh(best: Tensor, chosen: Tensor, expert_scales: Tensor) -> tuple[Tensor, Tensor]:
    return best.float().softmax(1) * expert_scales[chosen], chosen.int()
