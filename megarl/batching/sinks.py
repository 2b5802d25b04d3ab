"""Attention sinks: one learnt score for each head, which joins the softmax but has no value.

A fused kernel knows no sinks, but its backward pass derives all probabilities from the output and the
log-sum-exp that it saved. So we put the sinks into those two tensors in place, and the unchanged kernel then
gives the right gradients, in memory that is linear in the length.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_MASK_ALIGNMENT = 16  # of a mask's rows, in CUDA's memory-efficient kernel


class AddSinks(torch.autograd.Function):
    """Takes views of a kernel's own `output` [..., head_dim] and `log_sum` [...], and overwrites both."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, log_sum: Tensor, sinks: Tensor) -> Tensor:
        """`sinks` is broadcast to `log_sum`."""
        total = torch.logaddexp(log_sum, sinks.to(log_sum.dtype))
        output.data.mul_((log_sum - total).exp_()[..., None])  # through `data`, or autograd would refuse
        log_sum.data.copy_(total)
        ctx.save_for_backward(output, total, sinks)
        return output.view_as(output)

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor, None, Tensor]:
        output, total, sinks = ctx.saved_tensors
        d_sinks = -(sinks - total).exp() * (d_output.to(total.dtype) * output).sum(-1)
        return d_output, None, d_sinks.sum_to_size(sinks.shape).to(sinks.dtype)


def attend_with_sinks(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, sinks: Tensor
) -> Tensor:
    """SDPA on [batch, heads, tokens, head_dim], which is causal unless it has an additive `mask`.

    `sinks` is broadcast to [batch, heads, queries]. Only on a CPU may there be fewer KV heads.
    """
    if query.is_cpu:
        kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        return AddSinks.apply(*kernel(query, key, value, is_causal=mask is None, attn_mask=mask), sinks)
    if mask is not None:
        keys = mask.shape[-1]
        mask = F.pad(mask, (0, -keys % _MASK_ALIGNMENT))[..., :keys].expand(*query.shape[:3], keys)
    kernel = torch.ops.aten._scaled_dot_product_efficient_attention
    output, log_sum, *_ = kernel(query, key, value, mask, True, is_causal=mask is None)
    return AddSinks.apply(output, log_sum[..., : query.shape[2]], sinks)
