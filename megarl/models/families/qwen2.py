"""Qwen2 and Qwen2.5: Llama's layers, with biases on the queries, keys and values."""

from megarl.models.architecture import Architecture, Layer
from megarl.models.blocks.attention import Attention
from megarl.models.blocks.mlp import DenseMLP
from megarl.models.fields import Fields

ARCHITECTURE = "Qwen2ForCausalLM"


def describe(fields: Fields) -> Architecture:
    layer = Layer(Attention.of(fields, qkv_bias=True), DenseMLP.of(fields))
    return Architecture.of(fields, [layer] * fields.num_hidden_layers)
