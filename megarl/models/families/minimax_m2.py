"""MiniMax-M2: attention whose QK norms span all heads, and experts with a sigmoid router in every layer."""

from megarl.models.architecture import Architecture, Layer, Serving, prediction_layers
from megarl.models.blocks.attention import Attention
from megarl.models.blocks.experts import ExpertNames, Experts
from megarl.models.blocks.experts.routing import Routing
from megarl.models.fields import Fields

ARCHITECTURE = "MiniMaxM2ForCausalLM"
_NAMES = ExpertNames("block_sparse_moe", gate="w1", up="w3", down="w2", bias="e_score_correction_bias")
# transformers has these values built in. SGLang and the model's own code read them.
_FIXED = dict(use_qk_norm=True, qk_norm_type="per_layer", use_routing_bias=True, scoring_func="sigmoid")


def describe(fields: Fields) -> Architecture:
    for name, value in (_FIXED | dict(hidden_act="silu", shared_intermediate_size=0)).items():
        fields.require(name, value)
    attention = Attention.of(fields, partial_rope=True, qk_norm_over_heads=True)
    routing = Routing(fields.num_experts_per_tok, sigmoid=True)
    experts = Experts(
        fields.hidden_size, fields.intermediate_size, fields.num_local_experts, routing, names=_NAMES
    )
    assert attention.rope
    sglang = Serving(
        "tie_word_embeddings" if fields.tie_word_embeddings else None,
        has_attention_dp=True,
        by_name=("q_norm.weight", "k_norm.weight"),  # which only SGLang shards
        fields=(*_FIXED.items(), ("rotary_dim", attention.rope.dimensions)),
    )
    layers = [Layer(attention, experts)] * fields.num_hidden_layers
    return Architecture.of(fields, layers, untrained=prediction_layers(fields), sglang=sglang)
