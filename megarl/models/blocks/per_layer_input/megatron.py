"""Per-layer embeddings in training.

The first pipeline stage makes all layers' inputs. Each stage passes those of later layers on, as further
columns of its hidden states.
"""

import copy
from typing import Any

import torch
from megatron.core.models.common.embeddings.language_model_embedding import LanguageModelEmbedding
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from megarl.models.blocks.megatron_base import MegatronBlock, PackedTrees, ReplicatedLinear, RMSNorm
from megarl.models.blocks.mlp import Activation
from megarl.models.blocks.per_layer_input import PerLayerInput
from megarl.models.placement import padded_vocab


class MegatronPerLayerInput(MegatronBlock[PerLayerInput]):
    """Adds the layer's third block, for which Megatron has no slot."""

    def complete(self, layer: Any, number: int) -> None:
        layer.third_block = _GatedInput(self.block, number, layer.config)


class PerLayerEmbedding(torch.nn.Module):
    """Makes the inputs of all layers, [this rank's tokens, 1, layers * width]."""

    def __init__(self, block: PerLayerInput, config: TransformerConfig) -> None:
        super().__init__()
        self._block, wide = block, copy.copy(config)
        wide.hidden_size = block.layers * block.width
        rows = padded_vocab(block.vocab, config.tensor_model_parallel_size)
        self.table = LanguageModelEmbedding(wide, rows, max_sequence_length=0, position_embedding_type="none")
        self.projection = ReplicatedLinear(block.hidden, wide.hidden_size, config)
        self.norm = RMSNorm(config, block.width, config.layernorm_epsilon)

    def forward(self, input_ids: Tensor, embedded: Tensor) -> Tensor:
        block = self._block
        projected = self.projection(embedded)[0] * block.hidden**-0.5
        projected = self.norm(projected.unflatten(2, (block.layers, -1))).flatten(2)
        scale = torch.tensor(block.width**0.5, dtype=embedded.dtype).item()  # rounded, as Gemma does
        return (projected + self.table(input_ids[None], None) * scale) * 2**-0.5


def lend_inputs(
    block: PerLayerInput, layers: range, hidden: Tensor, inputs: Tensor, pack: PackedTrees
) -> tuple[Tensor, Tensor]:
    """Gives `layers` the first columns of `inputs`. Returns the hidden states and the other columns."""
    widths = [block.width] * len(layers)
    *own, later = inputs.split([*widths, inputs.shape[2] - sum(widths)], 2)
    lent = {("input", number): [part] for number, part in zip(layers, own, strict=True)}
    return pack.side_inputs.lend(hidden, lent), later


class _GatedInput(torch.nn.Module):
    def __init__(self, block: PerLayerInput, number: int, config: TransformerConfig) -> None:
        super().__init__()
        self._number = number
        self.gate = ReplicatedLinear(block.hidden, block.width, config)
        self.up = ReplicatedLinear(block.width, block.hidden, config)
        self.norm = RMSNorm(config, block.hidden, config.layernorm_epsilon)

    def forward(self, hidden: Tensor, pack: PackedTrees) -> Tensor:
        gate, own = pack.side_inputs.borrow(self.gate(hidden)[0], ("input", self._number))
        return self.norm(self.up(Activation.TANH_GELU.function(gate) * own)[0])
