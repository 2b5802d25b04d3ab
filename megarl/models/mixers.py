"""Modules that take the place of Megatron's self-attention, made of its parallel linear layers.

Its own gated and latent attention differ between its versions, and its delta net takes no packs and no CP.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.spec_utils import ModuleSpec
from torch import Tensor

from megarl.compat.cpu_norm import rms_norm
from megarl.models.blocks.attention import Attention
from megarl.models.blocks.delta_net import DeltaNet, log_decay
from megarl.models.blocks.latent import LATENT_EPS, LatentAttention
from megarl.models.layers import PackedForest, RMSNorm, attend_in_forest


def in_layer(mixer: type["Mixer"], block: Any) -> dict[str, Any]:
    """Fields of Megatron's `TransformerLayerSubmodules`."""
    return {"input_layernorm": RMSNorm, "self_attention": ModuleSpec(mixer, params={"block": block})}


def _summing_gradient(values: Tensor) -> Tensor:
    """Over TP. Megatron 0.16.1 drops the sum of a gradient that is not contiguous."""
    copied = tensor_parallel.copy_to_tensor_model_parallel_region(values)
    if copied.requires_grad:
        copied.register_hook(Tensor.contiguous)
    return copied


class Mixer(torch.nn.Module):
    def __init__(
        self,
        block: Any,
        config: TransformerConfig,
        layer_number: int,
        pg_collection: Any,
        name: str | None = None,  # Megatron 0.21 passes these two
        is_mtp_layer: bool = False,
    ) -> None:
        super().__init__()
        self.config, self._tp, self._cp = config, pg_collection.tp, pg_collection.cp
        self.linear_proj = tensor_parallel.RowParallelLinear(
            self._build(block),
            config.hidden_size,
            config=config,
            init_method=config.init_method,
            bias=False,
            input_is_parallel=True,
            skip_bias_add=True,
        )

    def forward(self, hidden: Tensor, packed_seq_params: PackedForest, **others: None) -> tuple[Tensor, None]:
        """`hidden` is [tokens, 1, hidden], under sequence parallelism this rank's tokens only."""
        assert all(value is None for value in others.values()), f"a mixer would ignore one of {list(others)}"
        mixed = self._mix(hidden, packed_seq_params)
        return self.linear_proj(mixed.reshape(len(mixed), 1, -1))

    def _build(self, block: Any) -> int:
        """Makes all but the last projection, and returns the width of that one's input."""
        raise NotImplementedError

    def _mix(self, hidden: Tensor, pack: PackedForest) -> Tensor:
        """[tokens, this rank's heads, dimensions]"""
        raise NotImplementedError

    def _by_heads(self, inputs: int, outputs: int) -> torch.nn.Module:
        config = self.config
        return tensor_parallel.ColumnParallelLinear(
            inputs, outputs, config=config, init_method=config.init_method, bias=False
        )

    def _parameter(self, *shape: int, split: bool) -> Any:
        """With `split`, it is this rank's rows. Else every TP rank has the same."""
        parameter: Any = torch.nn.Parameter(torch.empty(shape, dtype=self.config.params_dtype))
        if split:
            tensor_parallel.set_tensor_model_parallel_attributes(parameter, True, 0, 1)
        else:
            parameter.sequence_parallel = self.config.sequence_parallel  # Megatron then sums its gradient
        return parameter


class GatedAttention(Mixer):
    def _build(self, block: Attention) -> int:
        assert block.qk_norm and not block.qkv_bias
        self._block, eps = block, self.config.layernorm_epsilon
        self.linear_qkv = self._by_heads(
            block.hidden, (block.query_heads + 2 * block.kv_heads) * block.head_dim
        )
        # Megatron knows by these names that their gradients must be summed over TP.
        self.q_layernorm = RMSNorm(self.config, block.head_dim, eps)
        self.k_layernorm = RMSNorm(self.config, block.head_dim, eps)
        return block.heads * block.head_dim

    def _mix(self, hidden: Tensor, pack: PackedForest) -> Tensor:
        block, fused = self._block, self.linear_qkv(hidden)[0].squeeze(1)
        sharers, rank = max(1, self._tp.size() // block.kv_heads), self._tp.rank()
        if sharers > 1:  # each of these ranks holds a part of one KV head's rows
            fused = tensor_parallel.all_gather_last_dim_from_tensor_parallel_region(fused)
            fused = fused.chunk(block.kv_heads, 1)[rank // sharers]
        per_group = block.query_heads // block.kv_heads
        both, key, value = fused.unflatten(1, (-1, per_group + 2, block.head_dim)).split([per_group, 1, 1], 2)
        both = both.chunk(sharers, 2)[rank % sharers]
        query, gate = both.reshape(len(both), -1, 2, block.head_dim).unbind(2)
        query, key = self.q_layernorm(query), self.k_layernorm(key.squeeze(2))
        return attend_in_forest(block, query, key, value.squeeze(2), pack, self._cp) * gate.sigmoid()


class LatentSelfAttention(Mixer):
    def _build(self, block: LatentAttention) -> int:
        self._block = block
        self.down = self._parameter(sum(block.down_sizes), block.hidden, split=False)
        if block.query_rank:
            self.query_norm = RMSNorm(self.config, block.query_rank, LATENT_EPS)
        self.query_up = self._by_heads(block.query_rank or block.hidden, block.heads * block.key_dim)
        self.latent_norm = RMSNorm(self.config, block.rank, LATENT_EPS)
        self.up = self._by_heads(block.rank, block.heads * (block.plain_dim + block.value_dim))
        return block.heads * block.value_dim

    def _mix(self, hidden: Tensor, pack: PackedForest) -> Tensor:
        block = self._block
        narrow_queries, latent, shared_keys = F.linear(hidden, self.down).split(block.down_sizes, 2)
        queries, _ = self.query_up(self.query_norm(narrow_queries) if block.query_rank else hidden)
        keys_and_values, _ = self.up(self.latent_norm(latent))
        if self.config.sequence_parallel:
            shared_keys = tensor_parallel.gather_from_sequence_parallel_region(shared_keys)
        else:
            shared_keys = _summing_gradient(shared_keys)
        query, key, value = block.arrange(
            queries.squeeze(1), keys_and_values.squeeze(1), shared_keys.squeeze(1)
        )
        return attend_in_forest(block, query, key, value, pack, self._cp)[..., : block.value_dim]


class GatedDeltaNet(Mixer):
    """Under CP, a rank trades its tokens of all heads for all tokens of some heads, and back."""

    def _build(self, block: DeltaNet) -> int:
        self._block = own = block.part(self._tp.size())
        # With more CP ranks than that, several compute the same heads.
        self._parts = math.gcd(own.key_heads, self._cp.size())
        self.linear_in = self._by_heads(block.hidden, sum(block.projected))
        self.convolution = self._parameter(sum(own.sections), 1, own.taps, split=True)
        self.log_rate = self._parameter(own.value_heads, split=True)
        self.step_bias = self._parameter(own.value_heads, split=True)
        self.head_norm = self._parameter(own.value_dim, split=False)
        return block.sections[2]

    def _mix(self, hidden: Tensor, pack: PackedForest) -> Tensor:
        assert pack.recurrence
        block, weight = self._block, self.convolution
        channels, gate, rate, steps = self.linear_in(hidden)[0].squeeze(1).split(block.projected, 1)
        decay, rate = log_decay(steps, self.log_rate, self.step_bias), rate.sigmoid()
        if self._cp.size() > 1:
            channels = self._for_all_tokens(channels, block.sections)
            decay, rate = (self._for_all_tokens(each, [block.value_heads]) for each in (decay, rate))
            weight = self._by_part(weight[:, 0].T, block.sections)[self._cp.rank() % self._parts].T[:, None]
        convolved = pack.recurrence.convolve(channels, weight)
        split_heads = block.part(self._parts).split_heads
        output, _ = pack.recurrence.scan(pack.delta_rule, convolved, split_heads, decay, rate)
        if self._cp.size() > 1:
            output = self._for_all_heads(output)
        norm = self.head_norm
        if not self.config.sequence_parallel:  # it sees only this rank's heads
            norm = _summing_gradient(norm)
        return rms_norm(output, norm, self.config.layernorm_epsilon) * F.silu(gate).view_as(output)

    def _by_part(self, values: Tensor, sections: Sequence[int]) -> Tensor:
        """[parts, rows, columns / parts], where each part has its share of every section of the columns."""
        shares = [each.unflatten(1, (self._parts, -1)) for each in values.split_with_sizes(sections, 1)]
        return torch.cat(shares, 2).transpose(0, 1)

    def _for_all_tokens(self, values: Tensor, sections: Sequence[int]) -> Tensor:
        by_rank = self._by_part(values, sections).repeat(self._cp.size() // self._parts, 1, 1)
        return tensor_parallel.all_to_all(self._cp, by_rank).flatten(0, 1)

    def _for_all_heads(self, output: Tensor) -> Tensor:
        by_rank = tensor_parallel.all_to_all(self._cp, output.unflatten(0, (self._cp.size(), -1)))
        return by_rank.split(self._parts)[self._cp.rank() // self._parts].transpose(0, 1).flatten(1, 2)
