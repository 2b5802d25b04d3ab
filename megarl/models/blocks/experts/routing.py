"""Top-k routing of tokens to experts, shared by the trainer and the local engine."""

from dataclasses import dataclass

import torch
from torch import Tensor

from megarl.errors import UserError
from megarl.models.fields import Fields


@dataclass(frozen=True)
class Routing:
    """The rule by which a router's logits choose a token's experts and their weights."""

    active: int  # experts for each token
    renormalise: bool = True  # their weights sum to 1, before `scale`
    sigmoid: bool = False  # replaces the softmax; a fixed bias then affects the choice but not the weights
    groups: int = 1
    active_groups: int = 1  # a token chooses only within the groups whose two best experts score highest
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
        renormalise, scale = bool(fields.norm_topk_prob), fields.routed_scaling_factor
        return cls(active, renormalise, sigmoid=True, groups=groups, active_groups=active_groups, scale=scale)

    @torch.no_grad()
    def choose(self, logits: Tensor, bias: Tensor | None) -> Tensor:
        """Returns the chosen experts [tokens, active] for `logits` [tokens, experts]."""
        scores = logits if bias is None else logits.sigmoid() + bias
        if self.active_groups < self.groups:
            grouped = scores.unflatten(1, (self.groups, -1))
            group_scores = grouped.topk(2).values.sum(-1)
            unused = torch.ones_like(group_scores, dtype=torch.bool)
            unused.scatter_(1, group_scores.topk(self.active_groups).indices, False)
            scores = grouped.masked_fill(unused[..., None], -torch.inf).flatten(1)
        return scores.topk(self.active).indices

    def weigh(self, logits: Tensor, chosen: Tensor) -> Tensor:
        """Returns the weights of the `chosen` experts, [tokens, active]."""
        if not self.sigmoid:
            if self.renormalise:
                return logits.gather(1, chosen).softmax(1)
            return logits.softmax(1).gather(1, chosen)
        weights = logits.gather(1, chosen).sigmoid()
        if self.renormalise:
            weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
        return weights * self.scale
