"""A layer's experts as two stacked weights, and their matmuls with rows that are sorted by expert."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.fusions.fused_bias_swiglu import weighted_bias_swiglu_impl
from megatron.core.tensor_parallel import set_tensor_model_parallel_attributes
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from megarl.distributed.startup import local_device
from megarl.models.blocks.experts import Experts
from megarl.models.blocks.mlp import Activation

_GROUPED_ALIGNMENT = 8  # torch's grouped matmul needs rows of a multiple of 16 bytes


class StackedExperts(torch.nn.Module):
    """Experts that use one grouped matmul. Without Transformer Engine, Megatron runs one per expert."""

    def __init__(
        self, experts: int, config: TransformerConfig, pg_collection: Any, name: str | None = None
    ) -> None:
        super().__init__()
        self._config, self._count, self._etp = config, experts, pg_collection.expt_tp
        self._fused_swiglu, self._grouped = config.bias_activation_fusion, config.moe_grouped_gemm
        # LoRA updates, by the weight's name. Each takes the matmul's input and output, and the counts.
        self.updates: dict[str, Callable[[Tensor, Tensor, Tensor], Tensor]] = {}

    def build(self, block: Experts) -> None:
        """Allocates the experts' weights. Megatron calls the constructor, and does not pass the block."""
        width, self._activation = block.width // self._etp.size(), block.activation
        rows = (block.activation.matrices - 1) * width
        self.gate_up = new_stack((self._count, rows, block.inputs), 1, self._config)
        self.down = new_stack((self._count, block.inputs, width), 2, self._config)

    def forward(self, hidden: Tensor, counts: Tensor, weights: Tensor) -> tuple[Tensor, None]:
        """`hidden` [rows, hidden] is sorted by expert, as `weights` [rows] is. `counts` is on the host."""
        activate = fused_swiglu if self._fused_swiglu else partial(weighted, self._activation)
        activated = activate(self._project(hidden, "gate_up", counts), weights[:, None])
        return self._project(activated, "down", counts), None

    def _project(self, rows: Tensor, name: str, counts: Tensor) -> Tensor:
        multiply = grouped_product if self._grouped and len(rows) else product_by_expert
        output = multiply(rows, getattr(self, name), counts)
        return self.updates[name](rows, output, counts) if name in self.updates else output


def new_stack(shape: tuple[int, ...], split_axis: int, config: TransformerConfig) -> torch.nn.Parameter:
    weight: Any = torch.nn.Parameter(torch.empty(shape, dtype=config.params_dtype, device=local_device()))
    set_tensor_model_parallel_attributes(weight, True, split_axis, 1)
    weight.allreduce = config.expert_model_parallel_size == 1  # otherwise reduced over the expert DP group
    return weight


def grouped_product(hidden: Tensor, weight: Tensor, counts: Tensor) -> Tensor:
    ends = counts.to(hidden.device, non_blocking=True).cumsum(0, dtype=torch.int32)
    transposed = weight.transpose(1, 2)
    if transposed.requires_grad and not counts.all():
        # On a B200, torch is reported to leave the gradient of a group without rows unwritten.
        idle = (counts == 0).to(hidden.device, non_blocking=True)[:, None, None]
        transposed.register_hook(lambda gradient: gradient.masked_fill(idle, 0))
    return F.grouped_mm(hidden, transposed, offs=ends)


def product_by_expert(hidden: Tensor, weight: Tensor, counts: Tensor) -> Tensor:
    return torch.cat(list(map(F.linear, hidden.split(counts.tolist()), weight.unbind())))


def grouped_low_rank(hidden: Tensor, a: Tensor, b: Tensor, counts: Tensor) -> Tensor:
    """Each row times its expert's `B A`, from `a` [experts, rank, in] and `b` [experts, out, rank]."""
    if padding := -a.shape[1] % _GROUPED_ALIGNMENT:
        a, b = F.pad(a, (0, 0, 0, padding)), F.pad(b, (0, padding))
    return grouped_product(grouped_product(hidden, a, counts), b, counts)


def low_rank_by_expert(hidden: Tensor, a: Tensor, b: Tensor, counts: Tensor) -> Tensor:
    return product_by_expert(product_by_expert(hidden, a, counts), b, counts)


def fused_swiglu(gate_up: Tensor, weights: Tensor) -> Tensor:
    return weighted_bias_swiglu_impl(gate_up, None, weights)


def weighted(activation: Activation, projected: Tensor, weights: Tensor) -> Tensor:
    return (activation(projected) * weights).to(projected.dtype)
