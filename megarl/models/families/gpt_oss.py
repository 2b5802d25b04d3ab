"""gpt-oss: attention with sinks and a window in every other layer, and experts with biases."""

from megarl.models.architecture import Architecture, Layer, Serving
from megarl.models.blocks.attention import Attention, windows_by_layer
from megarl.models.blocks.biased_experts import BiasedExperts
from megarl.models.fields import Fields

ARCHITECTURE = "GptOssForCausalLM"


def describe(fields: Fields) -> Architecture:
    sizes, limit, sharpness = (
        (fields.intermediate_size, fields.num_local_experts),
        fields.swiglu_limit,
        fields.swiglu_alpha,
    )
    experts = BiasedExperts.of(fields, *sizes, limit=limit, sharpness=sharpness)
    biases = {"qkv_bias": fields.attention_bias, "output_bias": fields.attention_bias}
    layers = [
        Layer(Attention.of(fields, window=window, sinks=True, **biases), experts)
        for window in windows_by_layer(fields)
    ]
    sglang = Serving(
        ignores="tie_word_embeddings" if fields.tie_word_embeddings else None,
        ignores_windows=False,
        has_fp8=False,
        cpu_attention="intel_amx",
        fields=(("hidden_act_alpha", sharpness),),
    )
    return Architecture.of(fields, layers, sglang=sglang)
