"""Granite, with its attention scale, and without the three other multipliers that it can have."""

from dataclasses import replace

from megarl.models.architecture import Architecture, Layer
from megarl.models.blocks.attention import Attention
from megarl.models.blocks.mlp import DenseMLP

ARCHITECTURE = "GraniteForCausalLM"


def describe(fields):
    attention = replace(Attention.of(fields), scale=fields.attention_multiplier)
    return Architecture.of(fields, [Layer(attention, DenseMLP.of(fields))] * fields.num_hidden_layers)
