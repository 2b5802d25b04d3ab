"""Latent attention in the local engine."""

from typing import ClassVar

import torch
from torch import Tensor

from megarl.compat.cpu_norm import rms_norm
from megarl.models.blocks.latent_attention import LATENT_EPS
from megarl.models.blocks.local_base import ForwardPass, LocalBlock


class LocalLatentAttention(LocalBlock):
    """Latent attention that caches full keys and values, like any other attention, and not the latent."""

    linears: ClassVar = {
        "down": ["self_attn.q_a_proj", "self_attn.kv_a_proj_with_mqa"],
        "query_up": ["self_attn.q_proj", "self_attn.q_b_proj"],
        "up": ["self_attn.kv_b_proj"],
        "output": ["self_attn.o_proj"],
    }

    def _compute(self, normed: Tensor, shared: ForwardPass) -> Tensor:
        block, module, products = self._block, self._layer.self_attn, self.products
        query_latent, latent, shared_keys = products["down"](normed).split_with_sizes(block.down_sizes, 1)
        if block.query_rank:
            normed = rms_norm(query_latent, module.q_a_layernorm.weight, LATENT_EPS)
        keys_and_values = products["up"](rms_norm(latent, module.kv_a_layernorm.weight, LATENT_EPS))
        fused = torch.cat(block.arrange(products["query_up"](normed), keys_and_values, shared_keys), 1)
        return products["output"](self._attend(fused, shared)[..., : block.value_dim].flatten(1))
