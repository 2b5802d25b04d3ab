"""SmolLM3: Llama's layers, some of which have no rope. It shows that a family is one file."""

from dataclasses import replace

from megarl.models.architecture import Architecture, Layer
from megarl.models.blocks.attention import Attention
from megarl.models.blocks.mlp import DenseMLP

ARCHITECTURE = "SmolLM3ForCausalLM"


def describe(fields):
    with_rope, mlp = Attention.of(fields), DenseMLP.of(fields)
    without_rope = replace(with_rope, rope=None)
    uses_rope = fields.no_rope_layers[: fields.num_hidden_layers]
    layers = [Layer(with_rope if flag else without_rope, mlp) for flag in uses_rope]
    return Architecture.of(fields, layers)
