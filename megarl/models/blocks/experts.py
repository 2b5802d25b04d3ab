"""A mixture of experts: a router sends each token to a few gated MLPs, and all pass any shared one."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from megarl.distributed.layout import Layout
from megarl.models.blocks import PassSize
from megarl.models.blocks.mlp import norm_entry, projection_entries, require_silu
from megarl.models.blocks.routing import Routing
from megarl.models.entries import Entry, Split, single_tensor
from megarl.models.fields import Fields

if TYPE_CHECKING:
    from megarl.models.fusions import Fusions


@dataclass(frozen=True)
class ExpertNames:
    """What the checkpoint calls the block and each expert's projections."""

    block: str = "mlp"
    gate: str = "gate_proj"
    up: str = "up_proj"
    down: str = "down_proj"
    shared: str = "shared_experts"


@dataclass(frozen=True)
class Experts:
    hidden: int
    width: int  # of each expert
    count: int
    routing: Routing
    shared_width: int = 0  # of the shared experts together
    shared_gate: bool = False  # a sigmoid scales their output for each token
    names: ExpertNames = ExpertNames()

    products_per_pair = 0

    @classmethod
    def with_sigmoid(cls, fields: Fields) -> "Experts":
        """As DeepSeek-V3 and GLM configure them."""
        require_silu(fields)
        fields.require("moe_layer_freq", 1)
        width, routing = fields.moe_intermediate_size, Routing.with_sigmoid(fields)
        return cls(
            hidden=fields.hidden_size,
            width=width,
            count=fields.n_routed_experts,
            routing=routing,
            shared_width=width * fields.n_shared_experts,
        )

    @property
    def active(self) -> int:
        return self.routing.active

    def bias_name(self, layer: int) -> str | None:
        """Of the router's fixed bias, [experts], which stays in fp32 and is in no entry."""
        return f"model.layers.{layer}.mlp.gate.e_score_correction_bias" if self.routing.sigmoid else None

    def entries(self, layer: int) -> Iterator[Entry]:
        names = self.names
        stored, module = f"model.layers.{layer}.{names.block}", f"model.layers.{layer}.mlp"
        yield norm_entry(self.hidden, layer)
        yield Entry(
            tensors={f"{stored}.gate.weight": (self.count, self.hidden)},
            split=Split.NONE,
            megatron="mlp.router.weight",
            sglang=f"{stored}.gate.weight",
            transformers=f"{module}.gate.weight",
            layer=layer,
        )
        for expert in range(self.count):
            tensors = [f"{stored}.experts.{expert}.{part}.weight" for part in (names.gate, names.up)]
            yield Entry(
                tensors=dict.fromkeys(tensors, (self.width, self.hidden)),
                split=Split.ROWS,
                megatron="mlp.experts.gate_up",
                sglang=f"{stored}.experts.w13_weight",
                te="mlp.experts.linear_fc1.weight{}",
                transformers=f"{module}.experts.gate_up_proj",
                layer=layer,
                expert=expert,
            )
        for expert in range(self.count):
            yield Entry(
                tensors={f"{stored}.experts.{expert}.{names.down}.weight": (self.hidden, self.width)},
                split=Split.COLUMNS,
                megatron="mlp.experts.down",
                sglang=f"{stored}.experts.w2_weight",
                te="mlp.experts.linear_fc2.weight{}",
                transformers=f"{module}.experts.down_proj",
                layer=layer,
                expert=expert,
            )
        if self.shared_width:
            shared = f"{names.block}.{names.shared}"
            yield from projection_entries(self.hidden, self.shared_width, layer, shared, "mlp.shared_experts")
            if self.shared_gate:
                gate = "mlp.shared_experts.gate_weight"
                yield single_tensor(f"{shared}_gate.weight", (1, self.hidden), Split.NONE, gate, layer)

    def megatron_settings(self, te: bool, fusions: "Fusions") -> dict[str, Any]:
        return {
            "num_moe_experts": self.count,
            "moe_ffn_hidden_size": self.width,
            "moe_router_topk": self.active,
            "moe_router_pre_softmax": True,  # else Megatron refuses one expert; the router is our own
            "moe_shared_expert_intermediate_size": self.shared_width or None,
            "moe_shared_expert_gate": self.shared_gate,
            "moe_router_dtype": "fp32",
            "moe_router_load_balancing_type": "none",
            "moe_grouped_gemm": te or fusions.grouped_experts,
            "moe_permute_fusion": fusions.permutation,
        }

    def megatron_modules(self, te: bool) -> dict[str, Any]:
        from megarl.models.experts import StackedExperts
        from megarl.models.layers import stock_layer

        stock = stock_layer(te, num_experts=self.count, moe_grouped_gemm=te).submodules
        if not te:  # a partial in 0.21.0, and a ModuleSpec in 0.16.1
            parts = (
                stock.mlp.keywords["submodules"] if isinstance(stock.mlp, partial) else stock.mlp.submodules
            )
            parts.experts = StackedExperts
        return {"pre_mlp_layernorm": stock.pre_mlp_layernorm, "mlp": stock.mlp}

    def training_problem(self, layout: Layout) -> str | None:
        ranks = layout.etp * layout.ep * layout.pp
        if layout.world % ranks:
            return f"parallel.etp x ep x pp = {ranks} does not divide the number of ranks"
        if self.count % layout.ep:
            return f"parallel.ep={layout.ep} does not divide the model's {self.count} experts"
        if self.width % layout.etp:
            return f"parallel.etp={layout.etp} does not divide the experts' width of {self.width}"
        if self.shared_width % layout.tp:
            return f"parallel.tp={layout.tp} does not divide the shared experts' width of {self.shared_width}"
        if layout.tp > 1 and not layout.sequence:
            return "Megatron's experts need parallel.sequence=true when parallel.tp is above 1"
        return None

    def serving_problem(self, tp: int, ep: int = 1) -> str | None:
        if self.width % (tp // ep):
            return f"{f'/ rollout.ep={ep} ' * (ep > 1)}does not divide the experts' width of {self.width}"
        if self.shared_width % tp:
            return f"does not divide the shared experts' width of {self.shared_width}"
        return None

    @property
    def products_per_token(self) -> int:
        return (self.count + 3 * (self.active * self.width + self.shared_width)) * self.hidden

    def kept_activations(self, size: PassSize) -> float:
        """Each token's copies, with their gate, up and product. Routing is taken to be even."""
        per_copy = self.hidden * size.layout.etp + 3 * self.width
        shared = size.tokens * 3 * self.shared_width / size.layout.tp
        return size.normed_input(self.hidden) + size.stream_tokens * self.active * per_copy + shared

    def working_activations(self, size: PassSize) -> float:
        layout = size.layout
        weight_gradient = self.count / layout.ep * 2 * self.width / layout.etp * self.hidden
        exchanged = layout.ep > 1  # the tokens from other ranks are held before and after they are sorted
        per_copy = (2 + exchanged) * self.hidden * layout.etp + 3 * self.width
        return weight_gradient + size.stream_tokens * self.active * per_copy

    def cached_per_token(self, tp: int) -> int:
        return 0
