"""Qwen3-Next: Qwen3.5-MoE's blocks, with the delta net's projections interleaved head by head."""

from dataclasses import replace

from megarl.models.architecture import Architecture, EmbeddingSharding
from megarl.models.blocks.delta_net import DeltaNet
from megarl.models.families.qwen3_5_moe_text import gated_experts
from megarl.models.families.qwen3_5_text import with_blocks
from megarl.models.fields import Fields

ARCHITECTURE = "Qwen3NextForCausalLM"


def describe(fields: Fields) -> Architecture:
    fields.get("intermediate_size")  # of the dense MLPs, which no layer has
    net = replace(DeltaNet.of(fields), interleaved=True)
    model = with_blocks(fields, net, gated_experts(fields, fields.norm_topk_prob))
    ignores = "tie_word_embeddings" if model.tied else model.sglang.ignores
    sglang = replace(
        model.sglang, ignores=ignores, embedding=EmbeddingSharding.SPLIT, needs_old_rope_fields=True
    )
    return replace(model, sglang=sglang)
