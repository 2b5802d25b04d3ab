"""Qwen3-MoE: Qwen3's attention, and experts in some or all layers. It is also Qwen3-VL-MoE's text model."""

from typing import Any

from megarl.models.architecture import Architecture, Layer, Serving
from megarl.models.blocks.attention import Attention
from megarl.models.blocks.experts import Experts
from megarl.models.blocks.mlp import DenseMLP
from megarl.models.families import qwen3
from megarl.models.fields import Fields

ARCHITECTURE = "Qwen3MoeForCausalLM"
OTHER_TYPES = {"qwen3_vl_moe": "Qwen3VLMoeForConditionalGeneration"}


def describe(fields: Fields) -> Architecture:
    attention, dense = Attention.of(fields, qk_norm=True, window=fields.sliding_window), DenseMLP.of(fields)
    experts = Experts.of(fields, fields.moe_intermediate_size, fields.num_experts, fields.norm_topk_prob)
    period, dense_layers = fields.decoder_sparse_step, fields.mlp_only_layers or []
    layers = []
    for number in range(fields.num_hidden_layers):
        is_sparse = experts.count > 0 and (number + 1) % period == 0 and number not in dense_layers
        layers.append(Layer(attention, experts if is_sparse else dense))
    sglang_ignores = "tie_word_embeddings" if fields.tie_word_embeddings else None
    if any(layer.mlp is dense for layer in layers):
        sglang_ignores = "mlp_only_layers and decoder_sparse_step"
    sglang = Serving(sglang_ignores, has_attention_dp=True)
    return Architecture.of(fields, layers, untrained=qwen3.TOWER, sglang=sglang)


def unwrap(text: dict[str, Any]) -> dict[str, Any]:
    """transformers' Qwen3-VL-MoE always normalises the chosen experts' weights."""
    return qwen3.unwrap(text) | {"norm_topk_prob": True}
