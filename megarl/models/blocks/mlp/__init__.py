"""The dense feed-forward block: `down(activation(gate(x)) * up(x))`, or `down(activation(up(x)))`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Enum, auto

import torch.nn.functional as F
from torch import Tensor

from megarl.models.blocks.base import Block, PassSize
from megarl.models.entries import Split, TableEntry, single_tensor
from megarl.models.fields import Fields

USUAL_NORM = "post_attention_layernorm"


class Activation(Enum):
    """An MLP's nonlinearity."""

    SILU = auto()
    TANH_GELU = auto()
    SQUARED_RELU = auto()  # without a gate

    @property
    def is_gated(self) -> bool:
        return self is not Activation.SQUARED_RELU

    @property
    def matrices(self) -> int:
        """The projections of an MLP."""
        return 2 + self.is_gated

    @property
    def function(self) -> Callable[[Tensor], Tensor]:
        if self is Activation.SILU:
            return F.silu
        return _tanh_gelu if self is Activation.TANH_GELU else _squared_relu

    def __call__(self, projected: Tensor) -> Tensor:
        """The input of the down projection, from the fused output of the gate and the up projection."""
        if not self.is_gated:
            return self.function(projected)
        gate, up = projected.chunk(2, -1)
        return self.function(gate) * up


def norm_entry(hidden: int, layer: int, te: str | None = None, name: str = USUAL_NORM) -> TableEntry:
    return single_tensor(f"{name}.weight", (hidden,), Split.NONE, "pre_mlp_layernorm.weight", layer, te)


def projection_entries(
    hidden: int, width: int, layer: int, stored: str, megatron: str, is_gated: bool
) -> Iterator[TableEntry]:
    """`stored` and `megatron` name the MLP within its layer."""
    module = f"model.layers.{layer}.{stored}"
    names = ("gate", "up") if is_gated else ("up",)
    yield TableEntry(
        tensors={f"{module}.{name}_proj.weight": (width, hidden) for name in names},
        split=Split.ROWS,
        megatron=f"{megatron}.linear_fc1.weight",
        sglang=f"{module}.{'_'.join(names)}_proj.weight",
        layer=layer,
    )
    down = f"{megatron}.linear_fc2.weight"
    yield single_tensor(f"{stored}.down_proj.weight", (hidden, width), Split.COLUMNS, down, layer)


@dataclass(frozen=True)
class DenseMLP(Block):
    """An MLP that every token passes through."""

    hidden: int
    width: int
    activation: Activation = Activation.SILU
    norm: str = USUAL_NORM  # the checkpoint's names in the layer
    module: str = "mlp"

    mixes_tokens = False

    @classmethod
    def of(cls, fields: Fields) -> "DenseMLP":
        fields.require("hidden_act", "silu")
        return cls(fields.hidden_size, fields.intermediate_size)

    def entries(self, layer: int) -> Iterator[TableEntry]:
        yield norm_entry(self.hidden, layer, "mlp.linear_fc1.layer_norm_weight", self.norm)
        yield from projection_entries(
            self.hidden, self.width, layer, self.module, "mlp", self.activation.is_gated
        )

    def tp_problem(self, tp: int) -> str | None:
        return f"does not divide the MLP's width of {self.width}" if self.width % tp else None

    @property
    def served_adapters(self) -> set[str]:
        return {"gate_up_proj", "down_proj"} if self.activation.is_gated else set()

    @property
    def products_per_token(self) -> int:
        return self.activation.matrices * self.width * self.hidden

    def kept_activations(self, size: PassSize) -> float:
        return size.normed_input(self.hidden) + self.working_activations(size)

    def working_activations(self, size: PassSize) -> float:
        """The gate, the up projection and their product, or their gradients."""
        return size.tokens * self.activation.matrices * self.width / size.layout.tp


def _squared_relu(states: Tensor) -> Tensor:
    return F.relu(states).square()


def _tanh_gelu(states: Tensor) -> Tensor:
    return F.gelu(states, approximate="tanh")
