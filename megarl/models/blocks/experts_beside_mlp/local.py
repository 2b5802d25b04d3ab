"""Gemma 4's experts and dense MLP in the local engine."""

from typing import ClassVar

import torch.nn.functional as F
from torch import Tensor

from megarl.models.blocks.local_base import ForwardPass, LocalBlock
from megarl.models.blocks.mlp.local import LocalMLP


class LocalExpertsBesideMLP(LocalBlock):
    """Routes as the trainer does, and calls transformers' experts and norms."""

    linears: ClassVar = {"gate_up": ["mlp.gate_proj", "mlp.up_proj"], "down": ["mlp.down_proj"]}
    output_norm = LocalMLP.output_norm

    def _output(self, hidden: Tensor, shared: ForwardPass) -> Tensor:
        layer, routing, router = self._layer, self._block.routing, self._layer.router
        normed = self._normalise(hidden, router.scale, self._eps)
        logits = F.linear(normed.float(), router.proj.weight.float()) * self._block.hidden**-0.5
        chosen = routing.choose(logits, None)
        shared.attend.note_routes(self._number, chosen)
        weights = routing.weigh(logits, chosen) * router.per_expert_scale[chosen]
        routed = layer.experts(layer.pre_feedforward_layernorm_2(hidden), chosen, weights)
        gate_up = self.products["gate_up"](layer.pre_feedforward_layernorm(hidden))
        dense = self.products["down"](self._block.activation(gate_up))
        return layer.post_feedforward_layernorm_1(dense) + layer.post_feedforward_layernorm_2(routed)
