"""Experts in training, with our router and the start-up checks of their fused operations."""

import copy
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe import moe_utils
from torch import Tensor

from megarl.distributed.layout import Layout
from megarl.kernels.selfcheck import FusionCheck, compare_with_fp32
from megarl.models.blocks.experts import Experts, stacked
from megarl.models.blocks.experts.dispatchers import make_dispatcher
from megarl.models.blocks.megatron_base import (
    ForcedRoutes,
    MegatronBlock,
    ReplicatedLinear,
    replicated_parameter,
    stock_layer,
)
from megarl.models.blocks.mlp.megatron import activation_settings
from megarl.models.entries import Shape


class MegatronExperts(MegatronBlock[Experts]):
    """Builds Megatron's MoE layer, with our `Router` in place of Megatron's."""

    experts_type = stacked.StackedExperts  # without Transformer Engine

    def submodules(self) -> dict[str, Any]:
        stock = stock_layer(self.te, num_experts=self.block.count, moe_grouped_gemm=self.te).submodules
        if not self.te:
            spec = stock.mlp  # a partial in Megatron 0.21.0, and a ModuleSpec in 0.16.1
            parts = spec.keywords["submodules"] if isinstance(spec, partial) else spec.submodules
            parts.experts = self.experts_type
        return {"pre_mlp_layernorm": stock.pre_mlp_layernorm, "mlp": stock.mlp}

    def settings(self) -> dict[str, Any]:
        block = self.block
        return {
            **activation_settings(block.activation, self.fusions),
            "moe_latent_size": block.latent if block.latent and self.te else None,
            "num_moe_experts": block.count,
            "moe_ffn_hidden_size": block.width,
            "moe_router_topk": block.active,
            "moe_router_pre_softmax": True,  # only so that Megatron accepts top-1; our router ignores it
            "moe_shared_expert_intermediate_size": block.shared_width or None,
            "moe_shared_expert_gate": block.shared_gate,
            "moe_router_dtype": "fp32",
            "moe_router_load_balancing_type": "none",
            "moe_grouped_gemm": self.te or "grouped_experts" in self.fusions,
            "moe_permute_fusion": "permutation" in self.fusions,
        }

    def complete(self, layer: Any, number: int) -> None:
        layer.mlp.router = self._router(number, layer.config)
        if not self.te:
            layer.mlp.experts.build(self.block)
        if (latent := self.block.latent) and not self.te:  # Megatron builds these only with TE
            layer.mlp.config = copy.copy(layer.config)
            layer.mlp.config.moe_latent_size = latent
            layer.mlp.fc1_latent_proj = ReplicatedLinear(self.block.hidden, latent, layer.config)
            layer.mlp.fc2_latent_proj = ReplicatedLinear(latent, self.block.hidden, layer.config)
        if "permutation" not in self.fusions:
            layer.mlp.token_dispatcher = make_dispatcher(layer.config, layer.pg_collection)

    def _router(self, number: int, config: TransformerConfig) -> "Router":
        return Router(self.block, number, config)

    def fusion_checks(self, layout: Layout, has_cuda_kernels: bool) -> dict[str, FusionCheck]:
        if self.te:  # Transformer Engine has its own grouped matmul, and a fused token permutation
            return {"permutation": _check_permutation}
        # Small sizes, but as well or as badly aligned as the model's. The adapter's rank of 3 needs padding.
        hidden, width = 64 + self.block.inputs % 64, 64 + self.block.width // layout.etp % 64
        check_experts = partial(_check_grouped, stacked.grouped_product, stacked.product_by_expert)
        check_adapters = partial(_check_grouped, stacked.grouped_low_rank, stacked.low_rank_by_expert)
        return {
            "grouped_experts": partial(check_experts, hidden, {"weight": (4, width, hidden)}),
            "grouped_adapters": partial(check_adapters, hidden, {"A": (4, 3, hidden), "B": (4, width, 3)}),
        }


class Router(torch.nn.Module):
    """A MoE router that can follow an engine's choices of experts, and still gets a gradient.

    Megatron's own routing replay is one global queue, which interleaving and recomputation put out of order.
    """

    def __init__(self, block: Experts, layer: int, config: TransformerConfig) -> None:
        super().__init__()
        self.weight = replicated_parameter(config, block.count, block.hidden)
        self.layer, self._routing = layer, block.routing
        self.fixed_bias: Tensor | None = None  # not a buffer, which would be cast with the weights
        self.forced: ForcedRoutes | None = None  # the routes for the next forward call only

    def forward(
        self, hidden: Tensor, padding_mask: None, input_ids: None = None, packed_seq_params: Any = None
    ) -> tuple[Tensor, Tensor]:
        """Returns each expert's weight, and whether it is chosen. Both are [tokens, experts]."""
        assert padding_mask is None and self._routing.sigmoid == (self.fixed_bias is not None)
        logits = self._logits(hidden)
        chosen = self._routing.choose(logits, self.fixed_bias)
        if forced := self.forced:
            routes = forced.routes[self.layer].long().where(forced.uses[:, None] > 0, chosen)
            # A shared token counts once for each sample, so that the packing does not change the counts.
            overridden = ((routes[:, :, None] != chosen[:, None]).all(2).sum(1) * forced.uses).sum()
            forced.counts.add_(torch.stack([overridden, forced.uses.sum() * routes.shape[1]]))
            chosen, self.forced = routes, None
        weights = torch.zeros_like(logits).scatter(1, chosen, self._weigh(logits, chosen))
        return weights, torch.zeros_like(logits, dtype=torch.bool).scatter_(1, chosen, True)

    def _logits(self, hidden: Tensor) -> Tensor:
        return moe_utils.router_gating_linear(hidden, self.weight, None, torch.float32).flatten(0, -2)

    def _weigh(self, logits: Tensor, chosen: Tensor) -> Tensor:
        return self._routing.weigh(logits, chosen)


def _check_grouped(
    grouped: Any, plain: Any, hidden: int, weights: dict[str, Shape], dtype: torch.dtype, device: torch.device
) -> None:
    """Compares a grouped matmul with a loop over four experts, one of which gets no tokens."""
    counts, shapes = torch.tensor([5, 0, 131, 1]), {"input": (137, hidden), **weights}
    compare_with_fp32(partial(grouped, counts=counts), partial(plain, counts=counts), shapes, dtype, device)


def _check_permutation(dtype: torch.dtype, device: torch.device) -> None:
    chosen = (torch.arange(37, device=device)[:, None] + torch.tensor([0, 2], device=device)) % 5
    routes = F.one_hot(chosen, 6).any(1)
    sizes, swap = torch.tensor([[30, 44], [1, 0]], device=device)

    def round_trip(tokens: Tensor, probs: Tensor, fused: bool) -> Tensor:
        rows, weights, order, *_ = moe_utils.permute(tokens, routes, probs.float(), 2 * 37, fused=fused)
        rows, weights = moe_utils.sort_chunks_by_idxs(rows, sizes, swap, probs=weights, fused=fused)
        rows = (rows * weights[:, None]).to(tokens.dtype)
        rows, _ = moe_utils.sort_chunks_by_idxs(rows, sizes.flip(0), swap, fused=fused)
        return moe_utils.unpermute(rows, order, tokens.shape, routing_map=routes, fused=fused)

    shapes = {"input": (37, 64), "weight": (37, 6)}
    fused, plain = partial(round_trip, fused=True), partial(round_trip, fused=False)
    compare_with_fp32(fused, plain, shapes, dtype, device)
