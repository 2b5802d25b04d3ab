"""DeepSeek-V3 and R1, and Kimi K2: latent attention, and experts with a sigmoid router."""

from collections.abc import Sequence

from megarl.models.architecture import Architecture, Layer, Serving, prediction_layers
from megarl.models.blocks.experts import Experts
from megarl.models.blocks.latent import LatentAttention
from megarl.models.blocks.mlp import DenseMLP
from megarl.models.fields import Fields

ARCHITECTURE = "DeepseekV3ForCausalLM"
OTHER_TYPES = {"kimi_k2": ARCHITECTURE}


def describe(fields: Fields) -> Architecture:
    leading = fields.first_k_dense_replace or 0
    return with_dense_layers(fields, [number < leading for number in range(fields.num_hidden_layers)])


def with_dense_layers(fields: Fields, is_dense: Sequence[bool]) -> Architecture:
    attention, dense, experts = LatentAttention.of(fields), DenseMLP.of(fields), Experts.with_sigmoid(fields)
    layers = [Layer(attention, dense if each else experts) for each in is_dense]
    sglang = Serving(
        ignores="dense layers after sparse ones" if any(is_dense[sum(is_dense) :]) else None,
        by_name=True,
        fields=(
            ("first_k_dense_replace", sum(is_dense)),
            ("moe_layer_freq", 1),
            ("scoring_func", "sigmoid"),
            ("topk_method", "noaux_tc"),
        ),
    )
    return Architecture.of(fields, layers, untrained=prediction_layers(fields), sglang=sglang)
