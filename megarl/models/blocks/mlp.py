"""The dense feed-forward block: `down(silu(gate(x)) * up(x))`."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from megarl.distributed.layout import Layout
from megarl.models.blocks import PassSize
from megarl.models.entries import Entry, Split, single_tensor
from megarl.models.fields import Fields, not_implemented

if TYPE_CHECKING:
    from megarl.models.fusions import Fusions


def require_silu(fields: Fields) -> None:
    if fields.hidden_act != "silu":
        raise not_implemented(hidden_act=fields.hidden_act)


def norm_entry(hidden: int, layer: int, te: str | None = None) -> Entry:
    name = "post_attention_layernorm.weight"
    return single_tensor(name, (hidden,), Split.NONE, "pre_mlp_layernorm.weight", layer, te)


@dataclass(frozen=True)
class DenseMLP:
    hidden: int
    width: int

    products_per_pair = 0

    @classmethod
    def of(cls, fields: Fields) -> "DenseMLP":
        require_silu(fields)
        return cls(fields.hidden_size, fields.intermediate_size)

    def entries(self, layer: int) -> Iterator[Entry]:
        module = f"model.layers.{layer}.mlp"
        yield norm_entry(self.hidden, layer, te="mlp.linear_fc1.layer_norm_weight")
        yield Entry(
            tensors={
                f"{module}.{name}.weight": (self.width, self.hidden) for name in ("gate_proj", "up_proj")
            },
            split=Split.ROWS,
            megatron="mlp.linear_fc1.weight",
            sglang=f"{module}.gate_up_proj.weight",
            layer=layer,
        )
        shape = (self.hidden, self.width)
        yield single_tensor("mlp.down_proj.weight", shape, Split.COLUMNS, "mlp.linear_fc2.weight", layer)

    def megatron_settings(self, te: bool, fusions: "Fusions") -> dict[str, Any]:
        return {"ffn_hidden_size": self.width}

    def megatron_modules(self, te: bool) -> dict[str, Any]:
        from megarl.models.layers import stock_layer

        stock = stock_layer(te).submodules
        return {"pre_mlp_layernorm": stock.pre_mlp_layernorm, "mlp": stock.mlp}

    def training_problem(self, layout: Layout) -> str | None:
        problem = self.serving_problem(layout.tp)
        return f"parallel.tp={layout.tp} {problem}" if problem else None

    def serving_problem(self, tp: int) -> str | None:
        return f"does not divide the MLP's width of {self.width}" if self.width % tp else None

    @property
    def products_per_token(self) -> int:
        return 3 * self.width * self.hidden

    def kept_activations(self, size: PassSize) -> float:
        return size.normed_input(self.hidden) + self.working_activations(size)

    def working_activations(self, size: PassSize) -> float:
        """Gate, up and their product, or their gradients."""
        return size.tokens * 3 * self.width / size.layout.tp

    def cached_per_token(self, tp: int) -> int:
        return 0
