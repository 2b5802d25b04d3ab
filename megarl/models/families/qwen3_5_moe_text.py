"""Qwen3.5-MoE: Qwen3.5's layers with routed experts and one gated shared expert."""

from megarl.models.architecture import Architecture
from megarl.models.blocks.delta_net import DeltaNet
from megarl.models.blocks.experts import ExpertNames, Experts
from megarl.models.families.qwen3_5_text import with_blocks
from megarl.models.fields import Fields

ARCHITECTURE = "Qwen3_5MoeForCausalLM"
OTHER_TYPES = {"qwen3_5_moe": "Qwen3_5MoeForConditionalGeneration"}


def describe(fields: Fields) -> Architecture:
    fields.require("norm_topk_prob", True)
    return with_blocks(fields, DeltaNet.of(fields), gated_experts(fields, renormalise=True))


def gated_experts(fields: Fields, renormalise: bool) -> Experts:
    width, count = fields.moe_intermediate_size, fields.num_experts
    shared_width, names = fields.shared_expert_intermediate_size, ExpertNames(shared="shared_expert")
    return Experts.of(
        fields, width, count, renormalise, shared_width=shared_width, shared_gate=True, names=names
    )
