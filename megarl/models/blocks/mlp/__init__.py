"""The dense feed-forward block: `down(silu(gate(x)) * up(x))`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from megarl.models.blocks.base import Block, PassSize
from megarl.models.entries import Split, TableEntry, single_tensor
from megarl.models.fields import Fields

_USUAL_NORM = "post_attention_layernorm"


def norm_entry(hidden: int, layer: int, te: str | None = None, name: str = _USUAL_NORM) -> TableEntry:
    return single_tensor(f"{name}.weight", (hidden,), Split.NONE, "pre_mlp_layernorm.weight", layer, te)


def projection_entries(
    hidden: int, width: int, layer: int, stored: str, megatron: str
) -> Iterator[TableEntry]:
    """`stored` and `megatron` name the MLP within its layer."""
    module = f"model.layers.{layer}.{stored}"
    yield TableEntry(
        tensors={f"{module}.{name}.weight": (width, hidden) for name in ("gate_proj", "up_proj")},
        split=Split.ROWS,
        megatron=f"{megatron}.linear_fc1.weight",
        sglang=f"{module}.gate_up_proj.weight",
        layer=layer,
    )
    down = f"{megatron}.linear_fc2.weight"
    yield single_tensor(f"{stored}.down_proj.weight", (hidden, width), Split.COLUMNS, down, layer)


@dataclass(frozen=True)
class DenseMLP(Block):
    """A gated MLP that every token passes through."""

    hidden: int
    width: int
    gelu: bool = False  # GELU's tanh approximation replaces SiLU
    norm: str = _USUAL_NORM  # the checkpoint's name for the norm before the MLP

    mixes_tokens = False

    @classmethod
    def of(cls, fields: Fields) -> "DenseMLP":
        fields.require("hidden_act", "silu")
        return cls(fields.hidden_size, fields.intermediate_size)

    @property
    def activation(self) -> Callable[[Tensor], Tensor]:
        return _tanh_gelu if self.gelu else F.silu

    def entries(self, layer: int) -> Iterator[TableEntry]:
        yield norm_entry(self.hidden, layer, "mlp.linear_fc1.layer_norm_weight", self.norm)
        yield from projection_entries(self.hidden, self.width, layer, "mlp", "mlp")

    def tp_problem(self, tp: int) -> str | None:
        return f"does not divide the MLP's width of {self.width}" if self.width % tp else None

    @property
    def served_adapters(self) -> set[str]:
        return {"gate_up_proj", "down_proj"}

    @property
    def products_per_token(self) -> int:
        return 3 * self.width * self.hidden

    def kept_activations(self, size: PassSize) -> float:
        return size.normed_input(self.hidden) + self.working_activations(size)

    def working_activations(self, size: PassSize) -> float:
        """The gate, the up projection and their product, or their gradients."""
        return size.tokens * 3 * self.width / size.layout.tp


def _tanh_gelu(states: Tensor) -> Tensor:
    return F.gelu(states, approximate="tanh")
