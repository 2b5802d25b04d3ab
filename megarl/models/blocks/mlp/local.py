"""The local engine's forward pass of the dense MLP."""

from typing import ClassVar

from torch import Tensor

from megarl.kernels.cpu import LANES
from megarl.models.blocks.local_base import ForwardPass, LocalBlock


class LocalMLP(LocalBlock):
    """Computes gate and up in one matmul, and uses the CPU kernel for SwiGLU where it fits."""

    linears: ClassVar = {"gate_up": ["mlp.gate_proj", "mlp.up_proj"], "down": ["mlp.down_proj"]}
    output_norm = "post_feedforward_layernorm"

    def _compute(self, normed: Tensor, shared: ForwardPass) -> Tensor:
        gate_up = self.products["gate_up"](normed)
        if self._kernels and not self._block.gelu and self._block.width % LANES == 0:
            return self.products["down"](self._kernels.swiglu(gate_up))
        gate, up = gate_up.chunk(2, -1)
        return self.products["down"](self._block.activation(gate).mul_(up))
