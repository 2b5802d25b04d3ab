"""Latent attention in training."""

from typing import Any

import torch.nn.functional as F
from megatron.core import tensor_parallel
from torch import Tensor

from megarl.models.blocks.latent_attention import LATENT_EPS, LatentAttention
from megarl.models.blocks.megatron_base import (
    MegatronBlock,
    Mixer,
    PackedTrees,
    RMSNorm,
    attend_in_trees,
    summing_gradient,
)


class MegatronLatentAttention(MegatronBlock[LatentAttention]):
    def submodules(self) -> dict[str, Any]:
        return LatentSelfAttention.submodules(self.block, self.fusions)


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

    def _mix(self, hidden: Tensor, pack: PackedTrees) -> Tensor:
        block = self._block
        narrow_queries, latent, shared_keys = F.linear(hidden, self.down).split(block.down_sizes, 2)
        queries, _ = self.query_up(self.query_norm(narrow_queries) if block.query_rank else hidden)
        keys_and_values, _ = self.up(self.latent_norm(latent))
        if self.config.sequence_parallel:
            shared_keys = tensor_parallel.gather_from_sequence_parallel_region(shared_keys)
        else:
            shared_keys = summing_gradient(shared_keys)
        query, key, value = block.arrange(
            queries.squeeze(1), keys_and_values.squeeze(1), shared_keys.squeeze(1)
        )
        return attend_in_trees(block, query, key, value, pack, self._cp)[..., : block.value_dim]
