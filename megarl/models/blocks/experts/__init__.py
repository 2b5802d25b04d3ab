"""The mixture-of-experts block."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from megarl.config.engine import EngineLayout
from megarl.distributed.layout import Layout
from megarl.models.blocks.base import Block, PassSize
from megarl.models.blocks.experts.routing import Routing
from megarl.models.blocks.mlp import USUAL_NORM, Activation, norm_entry, projection_entries
from megarl.models.entries import Constant, Split, TableEntry, single_tensor
from megarl.models.fields import Fields


@dataclass(frozen=True)
class ExpertNames:
    """The checkpoint's names for the block and for each expert's projections."""

    block: str = "mlp"
    gate: str | None = "gate_proj"  # None for an activation without a gate
    up: str = "up_proj"
    down: str = "down_proj"
    shared: str = "shared_experts"
    bias: str = "gate.e_score_correction_bias"  # the sigmoid router's
    latent: tuple[str, str] = ("", "")  # the projections into and out of the experts' latent space
    norm: str = USUAL_NORM
    module: str = "mlp"  # transformers' name for the block


@dataclass(frozen=True)
class Experts(Block):
    """A router that sends each token to a few MLPs, and optional shared experts for all tokens."""

    hidden: int
    width: int  # of each expert
    count: int
    routing: Routing
    shared_width: int = 0  # of the shared experts together
    shared_gate: bool = False  # a sigmoid scales their output for each token
    names: ExpertNames = ExpertNames()
    activation: Activation = Activation.SILU
    latent: int = 0  # if set, the routed experts work on tokens that are projected to this size

    mixes_tokens = False

    @classmethod
    def of(cls, fields: Fields, width: int, count: int, renormalise: bool = True, **others: Any) -> "Experts":
        """Experts with a softmax router."""
        fields.require("hidden_act", "silu")
        routing = Routing(fields.num_experts_per_tok, renormalise)
        return cls(fields.hidden_size, width, count, routing, **others)

    @classmethod
    def with_sigmoid(cls, fields: Fields) -> "Experts":
        """Experts with a sigmoid router, from the config fields of DeepSeek-V3 and GLM."""
        fields.require("hidden_act", "silu")
        fields.require("moe_layer_freq", 1)
        width, routing = fields.moe_intermediate_size, Routing.with_sigmoid(fields)
        shared_width = width * fields.n_shared_experts
        return cls(fields.hidden_size, width, fields.n_routed_experts, routing, shared_width)

    @property
    def active(self) -> int:
        return self.routing.active

    @property
    def inputs(self) -> int:
        """The size of a token in the routed experts."""
        return self.latent or self.hidden

    @property
    def norm(self) -> str:
        return self.names.norm

    def constants(self, layer: int) -> Iterator[Constant]:
        """The sigmoid router's bias."""
        if self.routing.sigmoid:
            names = self.names
            stored, held = (
                f"model.layers.{layer}.{owner}.{names.bias}" for owner in (names.block, names.module)
            )
            yield Constant(stored, (self.count,), layer, "mlp.router.fixed_bias", held)

    def entries(self, layer: int) -> Iterator[TableEntry]:
        names = self.names
        stored, module = f"model.layers.{layer}.{names.block}", f"model.layers.{layer}.{names.module}"
        yield norm_entry(self.hidden, layer, name=names.norm)
        name, shape = f"{names.block}.gate.weight", (self.count, self.hidden)
        router = single_tensor(name, shape, Split.NONE, "mlp.router.weight", layer)
        yield replace(router, transformers=f"{module}.gate.weight")
        yield from self._expert_entries(layer, stored, module, stored)
        shapes = (self.latent, self.hidden), (self.hidden, self.latent)
        for number, (name, shape) in enumerate(
            zip(names.latent, shapes, strict=True) if self.latent else (), 1
        ):
            megatron = f"mlp.fc{number}_latent_proj.weight"
            yield single_tensor(f"{names.block}.{name}.weight", shape, Split.NONE, megatron, layer)
        if self.shared_width:
            shared, is_gated = f"{names.block}.{names.shared}", self.activation.is_gated
            yield from projection_entries(
                self.hidden, self.shared_width, layer, shared, "mlp.shared_experts", is_gated
            )
            if self.shared_gate:
                gate = "mlp.shared_experts.gate_weight"
                yield single_tensor(f"{shared}_gate.weight", (1, self.hidden), Split.NONE, gate, layer)

    def _expert_entries(self, layer: int, stored: str, module: str, served: str) -> Iterator[TableEntry]:
        """The last three name the owner of `experts` in the checkpoint, in transformers and in SGLang."""
        names = self.names
        for expert in range(self.count):
            tensors = [f"{stored}.experts.{expert}.{part}.weight" for part in (names.gate, names.up) if part]
            yield TableEntry(
                tensors=dict.fromkeys(tensors, (self.width, self.inputs)),
                split=Split.ROWS,
                megatron="mlp.experts.gate_up",
                sglang=f"{served}.experts.w13_weight",
                te="mlp.experts.linear_fc1.weight{}",
                transformers=f"{module}.experts.{'gate_up' if names.gate else 'up'}_proj",
                layer=layer,
                expert=expert,
            )
        for expert in range(self.count):
            yield TableEntry(
                tensors={f"{stored}.experts.{expert}.{names.down}.weight": (self.inputs, self.width)},
                split=Split.COLUMNS,
                megatron="mlp.experts.down",
                sglang=f"{served}.experts.w2_weight",
                te="mlp.experts.linear_fc2.weight{}",
                transformers=f"{module}.experts.down_proj",
                layer=layer,
                expert=expert,
            )

    def tp_problem(self, tp: int) -> str | None:
        width = self.shared_width
        return f"does not divide the shared experts' width of {width}" if width % tp else None

    def training_problem(self, layout: Layout) -> str | None:
        ranks = layout.etp * layout.ep * layout.pp
        if layout.world % ranks:
            return f"parallel.etp x ep x pp = {ranks} does not divide the number of ranks"
        if self.count % layout.ep:
            return f"parallel.ep={layout.ep} does not divide the model's {self.count} experts"
        if self.width % layout.etp:
            return f"parallel.etp={layout.etp} does not divide the experts' width of {self.width}"
        if problem := super().training_problem(layout):
            return problem
        if layout.tp > 1 and not layout.sequence:
            return "Megatron's experts need parallel.sequence=true when parallel.tp is above 1"
        return None

    def serving_problem(self, layout: EngineLayout) -> str | None:
        if self.width % layout.expert_tp:
            by_ep = f"/ rollout.ep={layout.ep} " if layout.ep > 1 else ""
            return f"{by_ep}does not divide the experts' width of {self.width}"
        return self.tp_problem(layout.tp)

    @property
    def products_per_token(self) -> int:
        in_mlps = self.active * self.width * self.inputs + self.shared_width * self.hidden
        return (self.count + 2 * self.latent) * self.hidden + self.activation.matrices * in_mlps

    def kept_activations(self, size: PassSize) -> float:
        """Each token's copies, with their gate, up and product. Assumes evenly balanced routing."""
        per_copy = self.inputs * size.layout.etp + self.activation.matrices * self.width
        shared = size.tokens * self.activation.matrices * self.shared_width / size.layout.tp
        return size.normed_input(self.hidden) + size.stream_tokens * self.active * per_copy + shared

    def working_activations(self, size: PassSize) -> float:
        layout, matrices = size.layout, self.activation.matrices
        weight_gradient = self.count / layout.ep * (matrices - 1) * self.width / layout.etp * self.inputs
        exchanged = layout.ep > 1  # the tokens from other ranks are held before and after they are sorted
        per_copy = (2 + exchanged) * self.inputs * layout.etp + matrices * self.width
        return weight_gradient + size.stream_tokens * self.active * per_copy
