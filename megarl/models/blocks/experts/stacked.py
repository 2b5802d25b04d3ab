"""A layer's experts as two stacked weights, and their matmuls with rows that are sorted by expert."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.fusions.fused_bias_swiglu import weighted_bias_swiglu_impl
from megatron.core.tensor_parallel import set_tensor_model_parallel_attributes
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from megarl.distributed.startup import local_device

_GROUPED_ALIGNMENT = 8  # torch's grouped matmul needs rows of a multiple of 16 bytes


class StackedExperts(torch.nn.Module):
    """Experts that use one grouped matmul. Without Transformer Engine, Megatron runs one per expert."""

    def __init__(
        self, experts: int, config: TransformerConfig, pg_collection: Any, name: str | None = None
    ) -> None:
        super().__init__()
        width, hidden = config.moe_ffn_hidden_size // pg_collection.expt_tp.size(), config.hidden_size
        self.gate_up = _stack((experts, 2 * width, hidden), 1, config)
        self.down = _stack((experts, hidden, width), 2, config)
        self._fused_swiglu, self._grouped = config.bias_activation_fusion, config.moe_grouped_gemm
        # LoRA updates, by the weight's name. Each takes the matmul's input and output, and the counts.
        self.updates: dict[str, Callable[[Tensor, Tensor, Tensor], Tensor]] = {}

    def forward(self, hidden: Tensor, counts: Tensor, weights: Tensor) -> tuple[Tensor, None]:
        """`hidden` [rows, hidden] is sorted by expert, as `weights` [rows] is. `counts` is on the host."""
        multiply = grouped_product if self._grouped and len(hidden) else product_by_expert
        activate = fused_swiglu if self._fused_swiglu else swiglu

        def project(rows: Tensor, name: str) -> Tensor:
            output = multiply(rows, getattr(self, name), counts)
            return self.updates[name](rows, output, counts) if name in self.updates else output

        return project(activate(project(hidden, "gate_up"), weights[:, None]), "down"), None


def _stack(shape: tuple[int, int, int], split_axis: int, config: TransformerConfig) -> torch.nn.Parameter:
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


def swiglu(gate_up: Tensor, weights: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    return (F.silu(gate) * up * weights).to(gate_up.dtype)
