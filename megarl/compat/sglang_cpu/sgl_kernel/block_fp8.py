"""Linear and MoE layers with block-FP8 weights. Unlike the CUDA kernels, they quantise no activations."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": lambda gate_up: F.silu(gate_up.chunk(2, -1)[0]) * gate_up.chunk(2, -1)[1],
    "gelu_tanh": lambda both: F.gelu(both.chunk(2, -1)[0], approximate="tanh") * both.chunk(2, -1)[1],
    "relu2": lambda up: F.relu(up).square(),
}


def linear(
    inputs: Tensor,
    weight: Tensor,
    scales: Tensor,
    block: Sequence[int],
    bias: Tensor | None,
    dtype: torch.dtype,
    is_packed: bool,
) -> Tensor:
    return F.linear(inputs, _dequantize(weight, scales, block).to(dtype), bias)


def experts(
    inputs: Tensor,
    gate_up: Tensor,
    down: Tensor,
    weights: Tensor,
    chosen: Tensor,
    in_place: bool,
    method: Any,
    gate_up_scales: Tensor,
    down_scales: Tensor,
    gate_up_zeros: None,
    down_zeros: None,
    block: Sequence[int],
    *settings: Any,  # of other families, and last the activation
) -> Tensor:
    def matrices(expert: int) -> list[Tensor]:
        pairs = (gate_up, gate_up_scales), (down, down_scales)
        return [_dequantize(fp8[expert], scales[expert], block).to(inputs.dtype) for fp8, scales in pairs]

    return sum_over_experts(inputs, matrices, weights, chosen, ACTIVATIONS[settings[-1]])


def sum_over_experts(
    inputs: Tensor,
    matrices: Callable[[int], Sequence[Tensor]],
    weights: Tensor,
    chosen: Tensor,
    activate: Callable[[Tensor], Tensor],
) -> Tensor:
    """The weighted sum of each token's `chosen` experts. Under EP, -1 marks another rank's expert.

    `matrices` gives an expert's two weights, and then any biases.
    """
    total = torch.zeros_like(inputs, dtype=torch.float32)
    for expert in chosen[chosen >= 0].unique().tolist():
        (tokens, slots), (gate_up, down, *biases) = torch.where(chosen == expert), matrices(expert)
        first, second = [bias.to(inputs.dtype) for bias in biases] or (None, None)
        activated = activate(F.linear(inputs[tokens], gate_up, first))
        total.index_add_(0, tokens, F.linear(activated, down, second) * weights[tokens, slots, None].float())
    return total.to(inputs.dtype)


def _dequantize(weight: Tensor, scales: Tensor, block: Sequence[int]) -> Tensor:
    rows, columns = (torch.arange(size) // step for size, step in zip(weight.shape, block, strict=True))
    return weight.float() * scales[rows][:, columns]
