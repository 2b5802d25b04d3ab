"""GLM-4.5 to 4.7: attention with partial rope, and experts with a sigmoid router after a few dense layers."""

from megarl.models.architecture import Architecture, Layer, Serving, prediction_layers
from megarl.models.blocks.attention import Attention
from megarl.models.blocks.experts import Experts
from megarl.models.blocks.mlp import DenseMLP
from megarl.models.fields import Fields

ARCHITECTURE = "Glm4MoeForCausalLM"


def describe(fields: Fields) -> Architecture:
    bias, qk_norm = fields.attention_bias, fields.use_qk_norm
    attention = Attention.of(fields, partial_rope=True, qkv_bias=bias, qk_norm=qk_norm)
    dense, experts = DenseMLP.of(fields), Experts.with_sigmoid(fields)
    count, leading = fields.num_hidden_layers, fields.first_k_dense_replace
    layers = [Layer(attention, dense if number < leading else experts) for number in range(count)]
    sglang = Serving("tie_word_embeddings" if fields.tie_word_embeddings else None, has_attention_dp=True)
    return Architecture.of(fields, layers, untrained=prediction_layers(fields), sglang=sglang)
