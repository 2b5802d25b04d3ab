"""Nemotron-H and Nemotron 3: each layer is one block, which is Mamba-2, attention without rope, or an MLP."""

from megarl.models.architecture import Architecture, Layer, Serving
from megarl.models.blocks.attention import Attention, layer_types
from megarl.models.blocks.base import Block
from megarl.models.blocks.experts import ExpertNames, Experts
from megarl.models.blocks.experts.routing import Routing
from megarl.models.blocks.mamba2 import Mamba2
from megarl.models.blocks.mlp import Activation, DenseMLP
from megarl.models.fields import Fields

ARCHITECTURE = "NemotronHForCausalLM"
# These choose initial values, kernels or prediction layers, or transformers has them and never reads them.
_WITHOUT_EFFECT = (
    *("chunk_size", "expand", "hidden_dropout", "layers_block_type", "moe_shared_expert_overlap"),
    *("mtp_layers_block_type", "num_logits_to_keep", "num_nextn_predict_layers", "rescale_prenorm_residual"),
    *("time_step_floor", "time_step_max", "time_step_min", "use_mamba_kernels"),
)
_NAMES = ExpertNames(
    block="mixer", gate=None, module="mixer", norm="norm", latent=("fc1_latent_proj", "fc2_latent_proj")
)


def describe(fields: Fields) -> Architecture:
    for name in _WITHOUT_EFFECT:
        fields.get(name)
    fields.require("tie_word_embeddings", False)
    hidden, heads, mamba = fields.hidden_size, fields.num_attention_heads, Mamba2.of(fields)
    blocks: dict[str, Block] = {
        "linear_attention": mamba,
        "full_attention": Attention(
            hidden, heads, fields.num_key_value_heads, fields.head_dim, None, module="mixer", norm="norm"
        ),
        "mlp": DenseMLP(hidden, fields.intermediate_size, Activation.SQUARED_RELU, "norm", "mixer"),
        "moe": Experts(
            hidden,
            fields.moe_intermediate_size,
            fields.n_routed_experts,
            Routing.with_sigmoid(fields),
            fields.moe_shared_expert_intermediate_size,
            names=_NAMES,
            activation=Activation.SQUARED_RELU,
            latent=fields.moe_latent_size or 0,
        ),
    }
    sglang = Serving(  # without attention DP, under which SGLang's own check of the residual stream fails
        by_name=(".mixer.A",),
        fields=(("mamba_n_groups", mamba.head_groups), ("mamba_d_conv", mamba.taps)),
    )
    return Architecture(
        tuple(Layer(blocks[kind]) for kind in layer_types(fields, *blocks)),
        hidden,
        fields.vocab_size,
        tied=False,
        norm_eps=fields.layer_norm_epsilon,
        context=fields.max_position_embeddings,
        embedding_module="embeddings",
        final_norm_module="norm_f",
        untrained=("mtp.",),
        sglang=sglang,
    )
