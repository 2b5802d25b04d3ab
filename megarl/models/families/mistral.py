"""Mistral: Llama's layers."""

from megarl.models.architecture import Architecture, Layer
from megarl.models.blocks.attention import Attention
from megarl.models.blocks.mlp import DenseMLP
from megarl.models.fields import Fields

ARCHITECTURE = "MistralForCausalLM"


def describe(fields: Fields) -> Architecture:
    layer = Layer(Attention.of(fields), DenseMLP.of(fields))
    return Architecture.of(fields, [layer] * fields.num_hidden_layers)
