"""Qwen3: Llama's layers, with a norm on each head's queries and keys."""

from megarl.models.architecture import Architecture, Layer
from megarl.models.blocks.attention import Attention
from megarl.models.blocks.mlp import DenseMLP
from megarl.models.fields import Fields

ARCHITECTURE = "Qwen3ForCausalLM"


def describe(fields: Fields) -> Architecture:
    layer = Layer(Attention.of(fields, qk_norm=True), DenseMLP.of(fields))
    return Architecture.of(fields, [layer] * fields.num_hidden_layers)
