"""Qwen3.5 to 3.8: gated delta nets, with gated attention in every fourth layer or so."""

from megarl.models.architecture import Architecture, EmbeddingSharding, Layer, Serving
from megarl.models.blocks.attention import Attention, layer_types
from megarl.models.blocks.delta_net import DeltaNet
from megarl.models.blocks.experts import Experts
from megarl.models.blocks.mlp import DenseMLP
from megarl.models.families.qwen3 import TOWER
from megarl.models.fields import Fields, not_implemented

ARCHITECTURE = "Qwen3_5ForCausalLM"
OTHER_TYPES = {"qwen3_5": "Qwen3_5ForConditionalGeneration"}


def describe(fields: Fields) -> Architecture:
    return with_blocks(fields, DeltaNet.of(fields), DenseMLP.of(fields))


def with_blocks(fields: Fields, net: DeltaNet, mlp: DenseMLP | Experts) -> Architecture:
    """On text, Qwen3.5's three rope axes have equal positions, which is plain rope."""
    fields.require("attn_output_gate", True)
    fields.require("output_gate_type", "silu", "swish")
    fields.require("mlp_only_layers", [])
    blocks: dict[str, Attention | DeltaNet] = {
        "full_attention": Attention.of(fields, partial_rope=True, qk_norm=True, gated=True),
        "linear_attention": net,
    }
    types = layer_types(fields, *blocks)
    if "full_attention" not in types:
        raise not_implemented(layer_types=types)
    interval = types.index("full_attention") + 1
    is_regular = all((kind == "full_attention") == (n % interval == 0) for n, kind in enumerate(types, 1))
    sglang = Serving(
        ignores=None if is_regular else "layer_types that follow no interval",
        has_attention_dp=not fields.tie_word_embeddings,
        by_name=("layernorm.weight", "q_norm.weight", "k_norm.weight", "model.norm.weight"),  # for 1 + weight
        omits=".self_attn",
        embedding=EmbeddingSharding.WHOLE_UNDER_ATTENTION_DP,
        fields=(
            ("full_attention_interval", interval),
            ("partial_rotary_factor", fields.rope_parameters.get("partial_rotary_factor", 1)),
        ),
    )
    layers = [Layer(blocks[kind], mlp) for kind in types]
    untrained = (*TOWER, "mtp.")
    return Architecture.of(fields, layers, centred_norms=True, untrained=untrained, sglang=sglang)
