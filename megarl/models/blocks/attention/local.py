"""Attention in the local engine."""

from functools import cached_property
from typing import ClassVar

import torch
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
        """[heads + kv heads, head_dim]"""
        block, module = self._block, self._layer.self_attn
        return torch.stack([module.q_norm.weight] * block.heads + [module.k_norm.weight] * block.kv_heads)

    def _compute(self, normed: Tensor, shared: ForwardPass) -> Tensor:
        block, tokens, gate = self._block, len(normed), None
        fused = self.products["qkv"](normed).view(tokens, -1, block.head_dim)
        if block.gated:
            query, gate = fused[:, : block.query_heads].unflatten(1, (-1, 2)).unbind(2)
            fused = torch.cat([query, fused[:, block.query_heads :]], 1)
        if block.qk_norm:
            queries_and_keys = fused[:, : len(self._head_norms)]
            queries_and_keys.copy_(self._normalise(queries_and_keys, self._head_norms, self._eps))
        if block.qk_norm_over_heads:
            module = self._layer.self_attn
            query, key, _ = fused.split([block.heads, block.kv_heads, block.kv_heads], 1)
            for states, norm in ((query.flatten(1), module.q_norm), (key.flatten(1), module.k_norm)):
                states.copy_(self._normalise(states, norm.weight, self._eps))
        attended = self._attend(fused, shared).reshape(tokens, -1)
        return self.products["output"](attended if gate is None else attended * gate.sigmoid().flatten(1))
