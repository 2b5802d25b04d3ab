"""The router in Megatron's layer of experts. It can follow an engine's choices, and learn all the same.

Megatron's own replay is one global queue, which interleaving and recomputation upset.
"""

from typing import Any

import torch
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe.moe_utils import router_gating_linear
from torch import Tensor

from megarl.models.blocks.experts import Experts
from megarl.models.blocks.megatron_base import ForcedRoutes


class Router(torch.nn.Module):
    def __init__(self, block: Experts, layer: int, config: TransformerConfig) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.empty(block.count, block.hidden, dtype=config.params_dtype))
        self.weight.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]
        self.layer, self._routing = layer, block.routing
        self.fixed_bias: Tensor | None = None  # no buffer, which would be cast with the weights
        self._forced: ForcedRoutes | None = None

    def follow(self, forced: ForcedRoutes | None) -> None:
        """For the next call."""
        self._forced = forced

    def forward(
        self, hidden: Tensor, padding_mask: None, input_ids: None = None, packed_seq_params: Any = None
    ) -> tuple[Tensor, Tensor]:
        """Each expert's weight, and whether it is chosen. Both are [tokens, experts]."""
        assert padding_mask is None and self._routing.sigmoid == (self.fixed_bias is not None)
        logits = router_gating_linear(hidden, self.weight, None, torch.float32).flatten(0, -2)
        chosen = self._routing.choose(logits, self.fixed_bias)
        if forced := self._forced:
            given = forced.routes[self.layer].long().where(forced.uses[:, None] > 0, chosen)
            # A shared token counts once for each sample, so that the packing does not change the counts.
            others = ((given[:, :, None] != chosen[:, None]).all(2).sum(1) * forced.uses).sum()
            forced.counts.add_(torch.stack([others, forced.uses.sum() * given.shape[1]]))
            chosen, self._forced = given, None
        weights = torch.zeros_like(logits).scatter(1, chosen, self._routing.weigh(logits, chosen))
        return weights, torch.zeros_like(logits, dtype=torch.bool).scatter_(1, chosen, True)
