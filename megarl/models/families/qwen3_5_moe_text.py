"""Qwen3.5-MoE: Qwen3.5's layers with routed experts and one gated shared expert."""

from megarl.models.architecture import Architecture
from megarl.models.blocks.experts import ExpertNames, Experts
from megarl.models.blocks.experts.routing import Routing
from megarl.models.blocks.mlp import require_silu
from megarl.models.families.qwen3_5_text import with_mlp
from megarl.models.fields import Fields

ARCHITECTURE = "Qwen3_5MoeForCausalLM"
OTHER_TYPES = {"qwen3_5_moe": "Qwen3_5MoeForConditionalGeneration"}


def describe(fields: Fields) -> Architecture:
    require_silu(fields)
    fields.require("norm_topk_prob", True)
    experts = Experts(
        hidden=fields.hidden_size,
        width=fields.moe_intermediate_size,
        count=fields.num_experts,
        routing=Routing(fields.num_experts_per_tok),
        shared_width=fields.shared_expert_intermediate_size,
        shared_gate=True,
        names=ExpertNames(shared="shared_expert"),
    )
    return with_mlp(fields, experts)
