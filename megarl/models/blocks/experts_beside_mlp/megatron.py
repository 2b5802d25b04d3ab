"""Gemma 4's experts and dense MLP in training."""

from typing import Any

import torch.nn.functional as F
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from megarl.compat.cpu_norm import rms_norm
from megarl.models.blocks.experts import Experts
from megarl.models.blocks.experts.megatron import MegatronExperts, Router
from megarl.models.blocks.experts_beside_mlp import NORMS
from megarl.models.blocks.megatron_base import RMSNorm, replicated_parameter


class ScaledRouter(Router):
    """A router that normalises its input, and multiplies each expert's weight by a learnt scale."""

    def __init__(self, block: Experts, layer: int, config: TransformerConfig) -> None:
        super().__init__(block, layer, config)
        self.scale = replicated_parameter(config, block.hidden)
        self.expert_scales = replicated_parameter(config, block.count)
        self._eps = config.layernorm_epsilon

    def _logits(self, hidden: Tensor) -> Tensor:
        return super()._logits(rms_norm(hidden, self.scale, self._eps)) * len(self.scale) ** -0.5

    def _weigh(self, logits: Tensor, chosen: Tensor) -> Tensor:
        # As an embedding, whose gradient is summed in a fixed order.
        return (
            super()._weigh(logits, chosen) * F.embedding(chosen, self.expert_scales.float()[:, None])[..., 0]
        )


class MegatronExpertsBesideMLP(MegatronExperts):
    """Builds Megatron's MoE layer on the plain residual stream, and puts the norms around its steps."""

    def submodules(self) -> dict[str, Any]:
        return {"mlp": super().submodules()["mlp"]}

    def complete(self, layer: Any, number: int) -> None:
        super().complete(layer, number)
        moe, config = layer.mlp, layer.config
        for name in NORMS:
            moe.add_module(name, RMSNorm(config, config.hidden_size, config.layernorm_epsilon))
        dense, before, after = moe.shared_experts_compute, moe.preprocess, moe.postprocess
        moe.shared_experts_compute = lambda hidden: moe.dense_output_norm(dense(moe.dense_norm(hidden)))
        moe.preprocess = lambda hidden, *others, **named: before(moe.routed_norm(hidden), *others, **named)
        moe.postprocess = lambda routed, of_dense: moe.routed_output_norm(after(routed, None)) + of_dense

    def _router(self, number: int, config: TransformerConfig) -> Router:
        return ScaledRouter(self.block, number, config)
