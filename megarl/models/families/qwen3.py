"""Qwen3: Llama's layers, with a norm on each head's queries and keys."""

from dataclasses import replace

from megarl.models.architecture import Architecture, Layer
from megarl.models.blocks.attention import Attention, windows_by_layer
from megarl.models.blocks.mlp import DenseMLP
from megarl.models.fields import Fields

ARCHITECTURE = "Qwen3ForCausalLM"


def describe(fields: Fields) -> Architecture:
    attention, mlp = Attention.of(fields, qk_norm=True), DenseMLP.of(fields)
    layers = [Layer(replace(attention, window=window), mlp) for window in windows_by_layer(fields)]
    return Architecture.of(fields, layers)
