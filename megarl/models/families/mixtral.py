"""Mixtral: Llama's attention, and experts in every layer."""

from megarl.models.architecture import Architecture, Layer, Serving
from megarl.models.blocks.attention import Attention
from megarl.models.blocks.experts import ExpertNames, Experts
from megarl.models.fields import Fields

ARCHITECTURE = "MixtralForCausalLM"


def describe(fields: Fields) -> Architecture:
    attention = Attention.of(fields, window=fields.sliding_window)
    names = ExpertNames(block="block_sparse_moe", gate="w1", up="w3", down="w2")
    experts = Experts.of(fields, fields.intermediate_size, fields.num_local_experts, names=names)
    layers = [Layer(attention, experts)] * fields.num_hidden_layers
    return Architecture.of(fields, layers, sglang=Serving(_sglang_ignores(fields, attention)))


def _sglang_ignores(fields: Fields, attention: Attention) -> str | None:
    if fields.tie_word_embeddings:
        return "tie_word_embeddings"
    if fields.rope_parameters["rope_type"] != "default":
        return "rope scaling"
    return "head_dim" if attention.heads * attention.head_dim != attention.hidden else None
