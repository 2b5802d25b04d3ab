"""Llama 2 and 3, and the models that use its class, such as SmolLM2."""

from megarl.models.architecture import Architecture, Layer
from megarl.models.blocks.attention import Attention
from megarl.models.blocks.mlp import DenseMLP
from megarl.models.fields import Fields

ARCHITECTURE = "LlamaForCausalLM"


def describe(fields: Fields) -> Architecture:
    layer = Layer(Attention.of(fields), DenseMLP.of(fields))
    return Architecture.of(fields, [layer] * fields.num_hidden_layers)
