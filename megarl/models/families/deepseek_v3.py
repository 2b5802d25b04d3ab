"""DeepSeek-V3 and R1, and Kimi K2 and K2.5: latent attention, and experts with a sigmoid router."""

from collections.abc import Sequence

from megarl.models.architecture import Architecture, Layer, Serving, prediction_layers
from megarl.models.blocks.experts import Experts
from megarl.models.blocks.latent_attention import LATENT_EPS, LatentAttention
from megarl.models.blocks.mlp import DenseMLP
from megarl.models.fields import Fields

ARCHITECTURE = "DeepseekV3ForCausalLM"
OTHER_TYPES = {"kimi_k2": ARCHITECTURE, "kimi_k25": "KimiK25ForConditionalGeneration"}
_VISION = ("vision_tower.", "mm_projector.", "model.vision_tower.", "model.mm_projector.")


def describe(fields: Fields) -> Architecture:
    leading = fields.first_k_dense_replace or 0
    return with_dense_layers(fields, [number < leading for number in range(fields.num_hidden_layers)])


def with_dense_layers(fields: Fields, is_dense: Sequence[bool]) -> Architecture:
    attention, mlp, experts = LatentAttention.of(fields), DenseMLP.of(fields), Experts.with_sigmoid(fields)
    layers = [Layer(attention, mlp if dense else experts) for dense in is_dense]
    other_epsilon = (
        f"gives latent attention's inner norms rms_norm_eps={fields.rms_norm_eps:g}, "
        f"where megarl and transformers use {LATENT_EPS:g}"
    )
    sglang = Serving(
        differs=None if fields.rms_norm_eps == LATENT_EPS else other_epsilon,
        ignores=_sglang_ignores(fields, is_dense),
        has_attention_dp=True,
        fields=(
            ("first_k_dense_replace", sum(is_dense)),
            ("moe_layer_freq", 1),
            ("scoring_func", "sigmoid"),
            ("topk_method", "noaux_tc"),
        ),
    )
    return Architecture.of(fields, layers, untrained=(*prediction_layers(fields), *_VISION), sglang=sglang)


def _sglang_ignores(fields: Fields, is_dense: Sequence[bool]) -> str | None:
    rope = fields.rope_parameters
    if any(is_dense[sum(is_dense) :]):
        return "dense layers after sparse ones"
    if fields.tie_word_embeddings:
        return "tie_word_embeddings"
    if rope["rope_type"] not in ("default", "yarn"):
        return f"rope_type={rope['rope_type']}"
    if rope.get("attention_factor") is not None or not rope.get("truncate", True):
        return "the rope's attention_factor and truncate"
    if rope.get("mscale_all_dim") and not rope.get("mscale"):
        return "the absence of mscale beside mscale_all_dim"
    if rope.get("mscale", 1) != 1 and not rope.get("mscale_all_dim"):
        return "the absence of mscale_all_dim beside mscale"
    return None
