"""gpt-oss's experts in the local engine."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.func import functional_call

from megarl.models.blocks.local_base import ForwardPass, LocalBlock

_STACKS = ("gate_up_proj", "down_proj")


class LocalBiasedExperts(LocalBlock):
    """Calls transformers' experts on transposed views, as a sync gives them [experts, outputs, inputs]."""

    @classmethod
    def lay_out(cls, block: Any, layer: Any) -> None:
        for stack in map(layer.mlp.experts.get_parameter, _STACKS):
            stack.data = stack.data.view(stack.mT.shape)

    def _compute(self, normed: Tensor, shared: ForwardPass) -> Tensor:
        routing, router, experts = self._block.routing, self._layer.mlp.router, self._layer.mlp.experts
        logits = F.linear(normed.float(), router.weight.float(), router.bias.float())
        chosen = routing.choose(logits, None)
        shared.attend.note_routes(self._number, chosen)
        stacks = {name: experts.get_parameter(name).mT for name in _STACKS}
        return functional_call(experts, stacks, (normed, chosen, routing.weigh(logits, chosen)))
