"""SmolLM3: Llama's layers, some of which have no rope. It shows that a family is one file."""

from dataclasses import replace

from megarl.models.architecture import Architecture, Layer
from megarl.models.blocks.attention import Attention
from megarl.models.blocks.mlp import DenseMLP

ARCHITECTURE = "SmolLM3ForCausalLM"


def describe(fields):
    with_rope, mlp = Attention.of(fields), DenseMLP.of(fields)
    without_rope = replace(with_rope, rope=None)
    layers = [Layer(with_rope if uses_rope else without_rope, mlp) for uses_rope in fields.no_rope_layers]
    return Architecture.of(fields, layers)
