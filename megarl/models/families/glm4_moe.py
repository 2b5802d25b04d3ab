"""GLM-4.5 to 4.7: attention with partial rope, and experts with a sigmoid router after a few dense layers."""

from megarl.models.architecture import Architecture, Layer, Serving, prediction_layers
from megarl.models.blocks.attention import Attention
from megarl.models.blocks.experts import Experts
from megarl.models.blocks.mlp import DenseMLP
from megarl.models.fields import Fields

ARCHITECTURE = "Glm4MoeForCausalLM"


def describe(fields: Fields) -> Architecture:
    attention = Attention.of(
        fields, partial_rope=True, qkv_bias=fields.attention_bias, qk_norm=fields.use_qk_norm
    )
    dense, experts = DenseMLP.of(fields), Experts.with_sigmoid(fields)
    layers = [
        Layer(attention, dense if number < fields.first_k_dense_replace else experts)
        for number in range(fields.num_hidden_layers)
    ]
    sglang = Serving("tie_word_embeddings" if fields.tie_word_embeddings else None, has_attention_dp=True)
    return Architecture.of(fields, layers, untrained=prediction_layers(fields), sglang=sglang)
