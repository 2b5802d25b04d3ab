"""Latent attention in training."""

from typing import Any

import torch.nn.functional as F
from megatron.core import tensor_parallel
from torch import Tensor

from megarl.models.blocks.latent_attention import LATENT_EPS, LatentAttention
from megarl.models.blocks.megatron_base import MegatronBlock, Mixer, PackedTrees, RMSNorm, summing_gradient


class MegatronLatentAttention(MegatronBlock[LatentAttention]):
    """Builds `LatentSelfAttention`."""

    def submodules(self) -> dict[str, Any]:
        return LatentSelfAttention.submodules(self.block, self.fusions)


class LatentSelfAttention(Mixer):
    """Latent attention with a replicated down projection, and up projections sharded by heads."""

    def _build(self, block: LatentAttention) -> int:
        self._block = block
        self.down = self._parameter(sum(block.down_sizes), block.hidden, split=False)
        if block.query_rank:
            self.query_norm = RMSNorm(self.config, block.query_rank, LATENT_EPS)
        self.query_up = self._column_parallel(block.query_rank or block.hidden, block.heads * block.key_dim)
        self.latent_norm = RMSNorm(self.config, block.rank, LATENT_EPS)
        self.up = self._column_parallel(block.rank, block.heads * (block.nope_dim + block.value_dim))
        return block.heads * block.value_dim

    def _mix(self, hidden: Tensor, pack: PackedTrees) -> Tensor:
        block = self._block
        query_latent, latent, shared_keys = F.linear(hidden, self.down).split(block.down_sizes, 2)
        queries, _ = self.query_up(self.query_norm(query_latent) if block.query_rank else hidden)
        keys_and_values, _ = self.up(self.latent_norm(latent))
        if self.config.sequence_parallel:
            shared_keys = tensor_parallel.gather_from_sequence_parallel_region(shared_keys)
        else:
            shared_keys = summing_gradient(shared_keys)
        query, key, value = block.arrange(*(x.squeeze(1) for x in (queries, keys_and_values, shared_keys)))
        return pack.attend(block, query, key, value, self._cp)[..., : block.value_dim]
