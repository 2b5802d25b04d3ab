"""The dense MLP in training."""

from typing import Any

from megarl.models.blocks.megatron_base import MegatronBlock, stock_layer
from megarl.models.blocks.mlp import DenseMLP


class MegatronMLP(MegatronBlock[DenseMLP]):
    """Builds Megatron's own MLP."""

    def submodules(self) -> dict[str, Any]:
        stock = stock_layer(self.te).submodules
        return {"pre_mlp_layernorm": stock.pre_mlp_layernorm, "mlp": stock.mlp}

    def settings(self) -> dict[str, Any]:
        return {
            "ffn_hidden_size": self.block.width,
            "activation_func": self.block.activation,
            "bias_activation_fusion": "swiglu" in self.fusions and not self.block.gelu,
        }
