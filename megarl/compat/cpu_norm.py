"""torch 2.13 has no RMSNorm kernel for the CPU, and composes one of seven operations and their backwards."""

from typing import Any

import torch
from torch import Tensor


def rms_norm(states: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Over the last dimension. `weight` may have further leading dimensions only if no gradient is needed."""
    if not (states.is_cpu and states.dtype == torch.float32):
        if weight.dim() > 1:
            return torch.rms_norm(states, states.shape[-1:], None, eps) * weight
        return torch.rms_norm(states, states.shape[-1:], weight, eps)
    if torch.is_grad_enabled():
        return _RMSNorm.apply(states, weight, eps)
    return (states * _inverse_rms(states, eps)).mul_(weight)


def _inverse_rms(states: Tensor, eps: float) -> Tensor:
    norms = torch.linalg.vector_norm(states, dim=-1, keepdim=True)
    return torch.addcmul(torch.full_like(norms, eps), norms, norms, value=1 / states.shape[-1]).rsqrt_()


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, eps: float) -> Tensor:
        inverse = _inverse_rms(states, eps)
        ctx.save_for_backward(states, weight, inverse)
        return (states * inverse).mul_(weight)

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor, Tensor, None]:
        states, weight, inverse = ctx.saved_tensors
        normed = states * inverse
        products = d_output * normed
        along = (products @ weight)[..., None] / len(weight)
        d_states = (d_output * weight).addcmul_(normed, along, value=-1).mul_(inverse)
        return d_states, products.reshape(-1, len(weight)).sum(0), None
