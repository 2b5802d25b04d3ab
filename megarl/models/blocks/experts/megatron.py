"""Experts in training: Megatron's MoE layer with our router, and the checks of its fused operations."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.transformer.moe import moe_utils
from torch import Tensor

from megarl.distributed.layout import Layout
from megarl.kernels.selfcheck import compare_with_fp32
from megarl.models.blocks.experts import Experts, stacked
from megarl.models.blocks.experts.dispatchers import make_dispatcher
from megarl.models.blocks.experts.router import Router
from megarl.models.blocks.megatron_base import FusionCheck, MegatronBlock, stock_layer


class MegatronExperts(MegatronBlock[Experts]):
    def submodules(self) -> dict[str, Any]:
        stock = stock_layer(self.te, num_experts=self.block.count, moe_grouped_gemm=self.te).submodules
        if not self.te:  # a partial in 0.21.0, and a ModuleSpec in 0.16.1
            parts = (
                stock.mlp.keywords["submodules"] if isinstance(stock.mlp, partial) else stock.mlp.submodules
            )
            parts.experts = stacked.StackedExperts
        return {"pre_mlp_layernorm": stock.pre_mlp_layernorm, "mlp": stock.mlp}

    def settings(self) -> dict[str, Any]:
        block = self.block
        return {
            "activation_func": F.silu,
            "bias_activation_fusion": "swiglu" in self.fusions,
            "num_moe_experts": block.count,
            "moe_ffn_hidden_size": block.width,
            "moe_router_topk": block.active,
            "moe_router_pre_softmax": True,  # else Megatron refuses one expert; the router is our own
            "moe_shared_expert_intermediate_size": block.shared_width or None,
            "moe_shared_expert_gate": block.shared_gate,
            "moe_router_dtype": "fp32",
            "moe_router_load_balancing_type": "none",
            "moe_grouped_gemm": self.te or "grouped_experts" in self.fusions,
            "moe_permute_fusion": "permutation" in self.fusions,
        }

    def complete(self, layer: Any, number: int) -> None:
        layer.mlp.router = Router(self.block, number, layer.config)
        if "permutation" not in self.fusions:
            layer.mlp.token_dispatcher = make_dispatcher(layer.config, layer.pg_collection)

    def fusion_checks(self, layout: Layout, has_cuda_kernels: bool) -> dict[str, FusionCheck]:
        if self.te:  # which has its own grouped product, and can permute the tokens
            return {"permutation": _check_permutation}
        sizes = self.block.hidden, self.block.width // layout.etp
        return {
            "grouped_experts": partial(_check_grouped, *sizes),
            "grouped_adapters": partial(_check_grouped_adapters, *sizes),
        }


def _check_grouped(hidden: int, width: int, dtype: torch.dtype, device: torch.device) -> None:
    """Small, but as well or badly aligned as the model's, and with an expert that has no tokens."""
    hidden, width, counts = 64 + hidden % 64, 64 + width % 64, torch.tensor([5, 0, 131, 1])
    compare_with_fp32(
        partial(stacked.grouped_product, counts=counts),
        partial(stacked.product_by_expert, counts=counts),
        {"input": (137, hidden), "weight": (4, width, hidden)},
        dtype,
        device,
    )


def _check_grouped_adapters(hidden: int, width: int, dtype: torch.dtype, device: torch.device) -> None:
    """Likewise, at a rank that needs padding."""
    hidden, width, counts = 64 + hidden % 64, 64 + width % 64, torch.tensor([5, 0, 131, 1])
    compare_with_fp32(
        partial(stacked.grouped_low_rank, counts=counts),
        partial(stacked.low_rank_by_expert, counts=counts),
        {"input": (137, hidden), "A": (4, 3, hidden), "B": (4, width, 3)},
        dtype,
        device,
    )


def _check_permutation(dtype: torch.dtype, device: torch.device) -> None:
    chosen = (torch.arange(37, device=device)[:, None] + torch.tensor([0, 2], device=device)) % 5
    routes = F.one_hot(chosen, 6).any(1)
    sizes, swap = torch.tensor([[30, 44], [1, 0]], device=device)

    def there_and_back(tokens: Tensor, probs: Tensor, fused: bool) -> Tensor:
        rows, weights, order, *_ = moe_utils.permute(tokens, routes, probs.float(), 2 * 37, fused=fused)
        rows, weights = moe_utils.sort_chunks_by_idxs(rows, sizes, swap, probs=weights, fused=fused)
        rows = (rows * weights[:, None]).to(tokens.dtype)
        rows, _ = moe_utils.sort_chunks_by_idxs(rows, sizes.flip(0), swap, fused=fused)
        return moe_utils.unpermute(rows, order, tokens.shape, routing_map=routes, fused=fused)

    shapes = {"input": (37, 64), "weight": (37, 6)}
    fused, plain = partial(there_and_back, fused=True), partial(there_and_back, fused=False)
    compare_with_fp32(fused, plain, shapes, dtype, device)
