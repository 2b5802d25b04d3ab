"""Gemma 3: sliding windows with their own rope in most layers, and a norm before and after each block."""

from megarl.models.architecture import Architecture, EmbeddingSharding, Layer, Serving
from megarl.models.blocks.attention import Attention, windows_by_layer
from megarl.models.blocks.mlp import Activation, DenseMLP
from megarl.models.fields import Fields

ARCHITECTURE = "Gemma3ForCausalLM"
OTHER_TYPES = {"gemma3": "Gemma3ForConditionalGeneration"}
_VISION = ("vision_tower.", "multi_modal_projector.")


def describe(fields: Fields) -> Architecture:
    fields.require("hidden_activation", "gelu_pytorch_tanh")
    mlp = DenseMLP(
        fields.hidden_size, fields.intermediate_size, Activation.TANH_GELU, "pre_feedforward_layernorm"
    )
    scale, layers = fields.query_pre_attn_scalar**-0.5, []
    for kind, window in zip(fields.layer_types, windows_by_layer(fields), strict=True):
        attention = Attention.of(fields, layer_type=kind, qk_norm=True, scale=scale, window=window)
        layers.append(Layer(attention, mlp, output_norms=True))
    embedding = EmbeddingSharding.WHOLE_AND_UNPADDED
    return Architecture.of(
        fields,
        layers,
        centred_norms=True,
        embedding_scale=fields.hidden_size**0.5,
        untrained=(*_VISION, *(f"model.{prefix}" for prefix in _VISION)),
        sglang=Serving(_sglang_ignores(fields), ignores_windows=False, embedding=embedding),
    )


def _sglang_ignores(fields: Fields) -> str | None:
    if not fields.tie_word_embeddings:
        return "a head that is not the embedding"
    if fields.rope_parameters["sliding_attention"]["rope_type"] != "default":
        return "rope scaling in the layers with a window"
    return None
