"""The dense MLP in training."""

from typing import Any

from megarl.models.blocks.megatron_base import Fusions, MegatronBlock, stock_layer
from megarl.models.blocks.mlp import Activation, DenseMLP


class MegatronMLP(MegatronBlock[DenseMLP]):
    """Builds Megatron's own MLP."""

    def submodules(self) -> dict[str, Any]:
        stock = stock_layer(self.te).submodules
        return {"pre_mlp_layernorm": stock.pre_mlp_layernorm, "mlp": stock.mlp}

    def settings(self) -> dict[str, Any]:
        return {
            "ffn_hidden_size": self.block.width,
            **activation_settings(self.block.activation, self.fusions),
        }


def activation_settings(activation: Activation, fusions: Fusions) -> dict[str, Any]:
    return {
        "activation_func": activation.function,
        "gated_linear_unit": activation.is_gated,
        "bias_activation_fusion": "swiglu" in fusions and activation is Activation.SILU,
    }
