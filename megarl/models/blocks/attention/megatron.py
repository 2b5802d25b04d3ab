"""Grouped-query attention in training."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.enums import AttnMaskType
from torch import Tensor

from megarl.models.blocks.attention import Attention
from megarl.models.blocks.megatron_base import (
    MegatronBlock,
    Mixer,
    PackedTrees,
    RMSNorm,
    stock_layer,
    summing_gradient,
)


class MegatronAttention(MegatronBlock[Attention]):
    """Builds Megatron's self-attention around `CoreAttention`, or else our `OwnAttention`."""

    def submodules(self) -> dict[str, Any]:
        block = self.block
        if not block.is_stock:
            return OwnAttention.submodules(block, self.fusions)
        stock = stock_layer(self.te, qk_layernorm=block.qk_norm).submodules
        parts = stock.self_attention.submodules
        parts.core_attention = partial(CoreAttention, block, self.attends_with_te)
        if block.qk_norm and not self.te:
            parts.q_layernorm = parts.k_layernorm = RMSNorm
        return {"input_layernorm": stock.input_layernorm, "self_attention": stock.self_attention}

    def settings(self) -> dict[str, Any]:
        return {
            "num_attention_heads": self.block.heads,
            "num_query_groups": self.block.kv_heads,
            "kv_channels": self.block.head_dim,
            "add_qkv_bias": self.block.qkv_bias,
            "qk_layernorm": self.block.qk_norm,
        }

    def complete(self, layer: Any, number: int) -> None:
        layer.self_attention.number = number

    @property
    def attends_with_te(self) -> bool:
        """Megatron's wrapper of Transformer Engine's attention takes one window for all layers."""
        return self.te and self.block.is_stock and self.block.window is None


class CoreAttention(torch.nn.Module):
    """Core attention over prefix trees, which neither Megatron's nor Transformer Engine's supports.

    Megatron's local core attention also lacks packed sequences and CP. Every argument that Megatron passes is
    named here, so a new one raises an error instead of being ignored.
    """

    def __init__(
        self,
        block: Attention,
        te: bool,
        *,
        config: TransformerConfig,
        layer_number: int,
        attn_mask_type: AttnMaskType,
        attention_type: str,
        cp_comm_type: str | None,
        softmax_scale: float | None,
        pg_collection: Any,
    ) -> None:
        super().__init__()
        assert attention_type == "self" and softmax_scale is None and config.window_size is None
        self._block, self._cp_group = block, pg_collection.cp
        self.fused = None  # Transformer Engine's attention, for micro-batches without shared prefixes
        if te:
            from megatron.core.extensions.transformer_engine import TEDotProductAttention

            self.fused = TEDotProductAttention(
                config=config,
                layer_number=layer_number,
                attn_mask_type=attn_mask_type,
                attention_type=attention_type,
                cp_comm_type=cp_comm_type,
                pg_collection=pg_collection,
            )

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: None,
        *,
        attn_mask_type: AttnMaskType,
        attention_bias: None,
        packed_seq_params: PackedTrees,
    ) -> Tensor:
        """`query`, `key` and `value` are [tokens, heads / tp, head_dim]."""
        assert mask is None and attention_bias is None and attn_mask_type == AttnMaskType.causal
        block, pack = self._block, packed_seq_params
        if self.fused and not pack.trees.branched:
            query, key = block.scaled(pack.rotate(query, block.rope)), pack.rotate(key, block.rope)
            return self.fused(
                query, key, value.contiguous(), None, attn_mask_type=attn_mask_type, packed_seq_params=pack
            )
        return pack.attend(block, query, key, value, self._cp_group).flatten(1)


class OwnAttention(Mixer):
    """Attention with the features that Megatron's lacks, such as gates, sinks and shared keys."""

    def _build(self, block: Attention) -> int:
        self._block, eps, self._has_output_bias = block, self.config.layernorm_epsilon, block.output_bias
        self.linear_qkv = self._column_parallel(
            block.hidden, block.fused_heads * block.head_dim, block.qkv_bias
        )
        self.sinks = self._parameter(block.heads // self._tp.size(), split=True) if block.sinks else None
        if block.qk_norm:  # Megatron knows by these names that their gradients must be summed over TP
            self.q_layernorm = RMSNorm(self.config, block.head_dim, eps)
        if block.qk_norm and block.kv_projections:
            self.k_layernorm = RMSNorm(self.config, block.head_dim, eps)
        if block.qk_norm_over_heads:
            self.q_scale = self._parameter(block.heads * block.head_dim, split=False)
            self.k_scale = self._parameter(block.kv_heads * block.head_dim, split=False)
        return block.heads * block.head_dim

    def _mix(self, hidden: Tensor, pack: PackedTrees) -> Tensor:
        block, gate, (query, *projected) = self._block, None, self._project(hidden)
        if block.gated:
            query, gate = query.unflatten(1, (-1, 2)).unbind(2)
        if block.qk_norm:
            query = self.q_layernorm(query)
        if projected:
            key, value = projected[0], projected[-1]
            if block.qk_norm:
                key = self.k_layernorm(key)
            if block.qk_norm_over_heads:
                query, key = self._normalise_over_heads(query, key)
            if block.value_norm:
                value = F.rms_norm(value, (block.head_dim,), eps=self.config.layernorm_epsilon)
            key, value = pack.keys_and_values(block, key, value, self._cp)
        else:
            query, key, value = pack.side_inputs.borrow(query, ("keys", block.keys_from))
        attended = pack.attend_to(block, query, key, value, self.sinks)
        if block.lends_keys:
            attended = pack.side_inputs.lend(attended, {("keys", self.number): (key, value)})
        return attended if gate is None else attended * gate.sigmoid()

    def _project(self, hidden: Tensor) -> list[Tensor]:
        """This rank's queries and the results of the `kv_projections`, each [tokens, heads, head_dim]."""
        block, fused = self._block, self.linear_qkv(hidden)[0].squeeze(1)
        if not block.kv_projections:
            return [fused.unflatten(1, (-1, block.head_dim))]
        kv_ranks, rank = max(1, self._tp.size() // block.kv_heads), self._tp.rank()
        if kv_ranks > 1:  # each of these ranks holds a part of one KV head's rows
            fused = tensor_parallel.all_gather_last_dim_from_tensor_parallel_region(fused)
            fused = fused.chunk(block.kv_heads, 1)[rank // kv_ranks]
        sizes = [block.query_heads // block.kv_heads] + [1] * len(block.kv_projections)
        query, *others = fused.unflatten(1, (-1, sum(sizes), block.head_dim)).split(sizes, 2)
        return [each.flatten(1, 2) for each in (query.chunk(kv_ranks, 2)[rank % kv_ranks], *others)]

    def _normalise_over_heads(self, query: Tensor, key: Tensor) -> list[Tensor]:
        """Applies RMSNorm to each token's queries, and to its keys, across the heads of all TP ranks.

        It averages the ranks' mean squares, which is also right if several ranks hold the same KV head.
        """
        ranks, normed = self._tp.size(), []
        squares = torch.stack([each.float().square().mean((1, 2), keepdim=True) for each in (query, key)])
        squares = summing_gradient(tensor_parallel.reduce_from_tensor_model_parallel_region(squares / ranks))
        factors = (squares + self.config.layernorm_epsilon).rsqrt()
        for states, factor, whole in zip((query, key), factors, (self.q_scale, self.k_scale), strict=True):
            parts = (whole if self.config.sequence_parallel else summing_gradient(whole)).view(
                -1, *states.shape[1:]
            )
            normed.append((states * factor).to(states.dtype) * parts[self._tp.rank() * len(parts) // ranks])
        return normed
