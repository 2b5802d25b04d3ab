"""Mistral: Llama's layers, perhaps with a sliding window."""

from dataclasses import replace

from megarl.models.architecture import Architecture, Layer
from megarl.models.blocks.attention import Attention, windows_by_layer
from megarl.models.blocks.mlp import DenseMLP
from megarl.models.fields import Fields

ARCHITECTURE = "MistralForCausalLM"


def describe(fields: Fields) -> Architecture:
    attention, mlp = Attention.of(fields), DenseMLP.of(fields)
    same = [fields.sliding_window] * fields.num_hidden_layers
    windows = windows_by_layer(fields) if fields.get("layer_types") else same
    return Architecture.of(fields, [Layer(replace(attention, window=window), mlp) for window in windows])
