"""The local engine's forward pass of the dense MLP."""

from typing import ClassVar

from torch import Tensor

from megarl.kernels.cpu import LANES
from megarl.models.blocks.local_base import ForwardPass, LocalBlock
from megarl.models.blocks.mlp import Activation


class LocalMLP(LocalBlock):
    """Computes gate and up in one matmul, and uses the CPU kernel for SwiGLU where it fits."""

    linears: ClassVar = {
        "gate_up": ["{block.module}.gate_proj", "{block.module}.up_proj"],
        "down": ["{block.module}.down_proj"],
    }
    output_norm = "post_feedforward_layernorm"

    def _compute(self, normed: Tensor, shared: ForwardPass) -> Tensor:
        gate_up = self.products["gate_up"](normed)
        if self._kernels and self._block.activation is Activation.SILU and self._block.width % LANES == 0:
            return self.products["down"](self._kernels.swiglu(gate_up))
        return self.products["down"](self._block.activation(gate_up))
