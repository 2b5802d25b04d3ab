"""How a router's logits choose a token's experts, and weigh them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from megarl.errors import UserError
from megarl.models.fields import Fields


@dataclass(frozen=True)
class Routing:
    active: int  # experts for each token
    renormalise: bool = True  # their weights sum to 1, before `scale`
    sigmoid: bool = False  # in the place of a softmax. A fixed bias then joins the choice, not the weights.
    groups: int = 1
    active_groups: int = 1  # those whose two best experts score highest, from which alone a token chooses
    scale: float = 1.0

    @classmethod
    def with_sigmoid(cls, fields: Fields) -> "Routing":
        fields.require("scoring_func", "sigmoid")
        fields.require("topk_method", "noaux_tc")
        count, active = fields.n_routed_experts, fields.num_experts_per_tok
        groups, active_groups = fields.n_group or 1, fields.topk_group or 1
        size = count // groups
        if count % groups or size < 2 or active_groups > groups or active > active_groups * size:
            raise UserError(
                f"config.json's n_group={groups} and topk_group={active_groups} do not suit "
                f"{active} of {count} experts"
            )
        return cls(
            active=active,
            renormalise=bool(fields.norm_topk_prob),
            sigmoid=True,
            groups=groups,
            active_groups=active_groups,
            scale=fields.routed_scaling_factor,
        )

    @torch.no_grad()
    def choose(self, logits: Tensor, bias: Tensor | None) -> Tensor:
        """[tokens, active] from [tokens, experts]."""
        scores = logits if bias is None else logits.sigmoid() + bias
        if self.active_groups < self.groups:
            grouped = scores.unflatten(1, (self.groups, -1))
            merits = grouped.topk(2).values.sum(-1)
            unused = torch.ones_like(merits, dtype=torch.bool)
            unused.scatter_(1, merits.topk(self.active_groups).indices, False)
            scores = grouped.masked_fill(unused[..., None], -torch.inf).flatten(1)
        return scores.topk(self.active).indices

    def weigh(self, logits: Tensor, chosen: Tensor) -> Tensor:
        """[tokens, active]"""
        if not self.sigmoid:
            return (
                logits.gather(1, chosen).softmax(1)
                if self.renormalise
                else logits.softmax(1).gather(1, chosen)
            )
        weights = logits.gather(1, chosen).sigmoid()
        if self.renormalise:
            weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
        return weights * self.scale
