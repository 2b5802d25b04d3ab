"""Gemma 4's experts, which stand beside a dense MLP. Each of the two has a norm before and after it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from megarl.models.blocks.base import PassSize
from megarl.models.blocks.experts import Experts
from megarl.models.blocks.mlp import projection_entries
from megarl.models.entries import Split, TableEntry, single_tensor

NORMS = {  # in Megatron, and in the checkpoint
    "dense_norm": "pre_feedforward_layernorm",
    "dense_output_norm": "post_feedforward_layernorm_1",
    "routed_norm": "pre_feedforward_layernorm_2",
    "routed_output_norm": "post_feedforward_layernorm_2",
}


@dataclass(frozen=True)
class ExpertsBesideMLP(Experts):
    """The dense MLP counts as the shared expert. The router has its own norm, and a scale for each expert."""

    works_with_te = False

    @property
    def norm(self) -> str:
        return NORMS["dense_norm"]

    def entries(self, layer: int) -> Iterator[TableEntry]:
        hidden, owner = self.hidden, f"model.layers.{layer}"
        for megatron, stored in NORMS.items():
            yield single_tensor(f"{stored}.weight", (hidden,), Split.NONE, f"mlp.{megatron}.weight", layer)
        yield single_tensor(
            "router.proj.weight", (self.count, hidden), Split.NONE, "mlp.router.weight", layer
        )
        yield single_tensor("router.scale", (hidden,), Split.NONE, "mlp.router.scale", layer)
        scales = single_tensor(
            "router.per_expert_scale", (self.count,), Split.NONE, "mlp.router.expert_scales", layer
        )
        yield replace(scales, sglang=f"{owner}.moe.per_expert_scale")
        yield from self._expert_entries(layer, owner, owner, f"{owner}.moe")
        yield from projection_entries(hidden, self.shared_width, layer, "mlp", "mlp.shared_experts", True)

    def kept_activations(self, size: PassSize) -> float:
        """Three norms read the input, and two more the outputs."""
        return super().kept_activations(size) + (2 + 4 * size.norm_copies) * size.stream_tokens * self.hidden
