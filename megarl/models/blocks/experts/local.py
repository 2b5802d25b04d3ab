"""Experts in the local engine."""

import torch.nn.functional as F
from torch import Tensor

from megarl.models.blocks.local_base import ForwardPass, LocalBlock


class LocalExperts(LocalBlock):
    """Routes as the trainer does, records the routes, and calls transformers' experts."""

    def _compute(self, normed: Tensor, shared: ForwardPass) -> Tensor:
        block, module = self._block, self._layer.get_submodule(self._block.names.module)
        logits = F.linear(normed.float(), module.gate.weight.float())  # in fp32, as in the trainer
        bias = module.get_buffer(block.names.bias) if block.routing.sigmoid else None
        chosen = block.routing.choose(logits, bias)
        shared.attend.note_routes(self._number, chosen)
        narrow, widen = map(module.get_submodule, block.names.latent) if block.latent else (_same, _same)
        output = widen(module.experts(narrow(normed), chosen, block.routing.weigh(logits, chosen)))
        if block.shared_width:
            shared_output = module.get_submodule(block.names.shared)(normed)
            if block.shared_gate:
                shared_output = shared_output * module.shared_expert_gate(normed).sigmoid()
            output += shared_output
        return output


def _same(states: Tensor) -> Tensor:
    return states
