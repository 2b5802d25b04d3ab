"""The norms and the output gate of Qwen3.5's full attention layers."""

import torch.nn.functional as F
from torch import Tensor


def _normalize(heads: Tensor, weight: Tensor, eps: float) -> Tensor:
    """An RMS norm whose weight is stored as its difference from 1."""
    return F.rms_norm(heads.float(), weight.shape, 1 + weight.float(), eps).to(heads.dtype)


def normalize_heads(
    query: Tensor, key: Tensor, query_weight: Tensor, key_weight: Tensor, eps: float, head_dim: int
) -> tuple[Tensor, Tensor]:
    """Returns the normalised query and key, both [tokens * heads, head_dim]."""
    return (
        _normalize(query.reshape(-1, head_dim), query_weight, eps),
        _normalize(key.reshape(-1, head_dim), key_weight, eps),
    )


def normalize_heads_and_split_gate(
    query_and_gate: Tensor,
    key: Tensor,
    query_weight: Tensor,
    key_weight: Tensor,
    eps: float,
    head_dim: int,
    heads: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns query, key and gate. In `query_and_gate`, each head's query is followed by its gate."""
    query, gate = query_and_gate.unflatten(-1, (heads, 2, head_dim)).unbind(-2)
    query, key = normalize_heads(query, key, query_weight, key_weight, eps, head_dim)
    return query, key, gate.contiguous()


def apply_gate(output: Tensor, gate: Tensor) -> None:
    output.mul_(gate.reshape(output.shape).sigmoid())
