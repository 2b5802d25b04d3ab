"""GLM-4.7-Flash: DeepSeek-V3's blocks."""

from dataclasses import replace

from megarl.errors import UserError
from megarl.models.architecture import Architecture
from megarl.models.families.deepseek_v3 import with_dense_layers
from megarl.models.fields import Fields

ARCHITECTURE = "Glm4MoeLiteForCausalLM"


def describe(fields: Fields) -> Architecture:
    is_dense = [kind != "sparse" for kind in fields.mlp_layer_types[: fields.num_hidden_layers]]
    # transformers reads only `mlp_layer_types`, and the model's own code only `first_k_dense_replace`.
    if (leading := fields.get("first_k_dense_replace")) not in (None, sum(is_dense)):
        raise UserError(f"config.json sets first_k_dense_replace={leading}; give mlp_layer_types that agree")
    model = with_dense_layers(fields, is_dense)
    if fields.q_lora_rank is None:
        sglang = replace(model.sglang, ignores="the q_proj of a model without q_lora_rank")
        return replace(model, sglang=sglang)
    return model
