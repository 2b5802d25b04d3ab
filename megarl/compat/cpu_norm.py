"""A faster RMSNorm for the CPU. torch 2.13 has no kernel there, and runs seven ops and their backwards."""

from functools import cache
from typing import Any

import torch
from torch import Tensor


def rms_norm(states: Tensor, weight: Tensor, eps: float) -> Tensor:
    """RMSNorm over the last dimension. `weight` may have leading dimensions only if no gradient is needed."""
    if not (states.is_cpu and states.dtype == torch.float32):
        if weight.dim() > 1:
            return torch.rms_norm(states, states.shape[-1:], None, eps) * weight
        return torch.rms_norm(states, states.shape[-1:], weight, eps)
    if torch.is_grad_enabled():
        return _RMSNorm.apply(states, weight, eps)
    return (states / _rms(states, eps)).mul_(weight)


def centred_rms_norm(states: Tensor, weight: Tensor, eps: float) -> Tensor:
    """RMSNorm scaled by `1 + weight`, in fp32: in bf16 that sum would lose most of a small weight."""
    return rms_norm(states.float(), 1 + weight.float(), eps).to(states.dtype)


def _rms(states: Tensor, eps: float) -> Tensor:
    floor, scale = _constants(states.shape[-1], eps)
    return torch.linalg.vector_norm(states, 2, -1, True).hypot_(floor).mul_(scale)


@cache
def _constants(size: int, eps: float) -> tuple[Tensor, Tensor]:
    """The constants of `_rms` as cached tensors, since torch would convert Python floats in every call."""
    return torch.tensor((size * eps) ** 0.5, device="cpu"), torch.tensor(size**-0.5, device="cpu")


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, eps: float) -> Tensor:
        inverse = _rms(states, eps).reciprocal_()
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
