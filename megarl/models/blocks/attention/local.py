"""Attention in the local engine."""

from functools import cached_property
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from megarl.models.blocks.local_base import ForwardPass, LocalBlock


class LocalAttention(LocalBlock):
    """Computes queries, keys and values in one matmul, and attends through the engine's KV cache."""

    linears: ClassVar = {
        "qkv": ["{block.module}.q_proj", "{block.module}.k_proj", "{block.module}.v_proj"],
        "output": ["{block.module}.o_proj"],
    }

    @cached_property
    def _head_norms(self) -> Tensor:
        """[normalised heads, head_dim]"""
        block, module = self._block, self._layer.self_attn
        of_keys = [module.k_norm.weight] * block.kv_heads if block.kv_projections else []
        of_values = [torch.ones_like(norm) for norm in of_keys if block.value_norm]
        return torch.stack([module.q_norm.weight] * block.heads + of_keys + of_values)

    def _compute(self, normed: Tensor, shared: ForwardPass) -> Tensor:
        block, tokens, gate = self._block, len(normed), None
        fused = self.products["qkv"](normed).view(tokens, -1, block.head_dim)
        if block.gated:
            query, gate = fused[:, : block.query_heads].unflatten(1, (-1, 2)).unbind(2)
            fused = torch.cat([query, fused[:, block.query_heads :]], 1)
        if block.keys_from is not None:  # rope takes all three, so there are unused keys and values
            fused = F.pad(fused, (0, 0, 0, 2 * block.kv_heads))
        elif block.keys_as_values:
            fused = torch.cat([fused, fused[:, block.heads :]], 1)
        if block.qk_norm:
            normalised = fused[:, : len(self._head_norms)]
            normalised.copy_(self._normalise(normalised, self._head_norms, self._eps))
        if block.qk_norm_over_heads:
            module = self._layer.self_attn
            query, key, _ = fused.split([block.heads, block.kv_heads, block.kv_heads], 1)
            for states, norm in ((query.flatten(1), module.q_norm), (key.flatten(1), module.k_norm)):
                states.copy_(self._normalise(states, norm.weight, self._eps))
        query, key_value = self._rotated(fused, shared)
        if block.lends_keys:
            shared.key_values[self._number] = key_value
        # A layer that reads another's keys attends as that one did, and so caches the same values again.
        layer = self._number if block.keys_from is None else block.keys_from
        sinks = self._layer.self_attn.sinks if block.sinks else None
        attended = shared.attend(layer, query, shared.key_values.get(layer, key_value), block.window, sinks)
        attended = attended.reshape(tokens, -1)
        return self.products["output"](attended if gate is None else attended * gate.sigmoid().flatten(1))
