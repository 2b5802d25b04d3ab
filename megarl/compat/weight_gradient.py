"""Fused accumulation of weight gradients in plain torch. Megatron has it only through an apex extension."""

import torch
from torch import Tensor


def add_weight_gradient(inputs: Tensor, d_outputs: Tensor, total: Tensor) -> None:
    """Adds `d_outputs.T @ inputs`, from [tokens, out] and [tokens, in], to `total`, which is fp32."""
    if inputs.dtype == total.dtype:
        total.addmm_(d_outputs.T, inputs)
    elif inputs.is_cuda:
        torch.addmm(total, d_outputs.T, inputs, out_dtype=torch.float32, out=total)
    else:
        total.add_(d_outputs.T @ inputs)
