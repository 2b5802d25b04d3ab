"""gpt-oss's experts: biases on the router and on every projection, and a clamped SwiGLU."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from megarl.distributed.layout import Layout
from megarl.models.blocks.base import PassSize
from megarl.models.blocks.experts import Experts
from megarl.models.blocks.mlp import norm_entry
from megarl.models.entries import Split, TableEntry, single_tensor


@dataclass(frozen=True)
class BiasedExperts(Experts):
    """Routed experts with biases. The rows of an expert's gate and up projection alternate in one matrix."""

    limit: float = 7.0
    sharpness: float = 1.702  # of the gate's sigmoid

    works_with_te = False

    def activate(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.unflatten(-1, (-1, 2)).unbind(-1)
        gate = gate.clamp(max=self.limit)
        return gate * (self.sharpness * gate).sigmoid() * (up.clamp(-self.limit, self.limit) + 1)

    def entries(self, layer: int) -> Iterator[TableEntry]:
        yield norm_entry(self.hidden, layer)
        for name, shape in {
            "mlp.router.weight": (self.count, self.hidden),
            "mlp.router.bias": (self.count,),
        }.items():
            yield single_tensor(name, shape, Split.NONE, name, layer)
        experts = f"model.layers.{layer}.mlp.experts"
        for projection, served, shape, split in (
            ("gate_up", "w13", (2 * self.width, self.hidden), Split.ROWS),
            ("down", "w2", (self.hidden, self.width), Split.COLUMNS),
        ):
            for kind, suffix in {"weight": "", "bias": "_bias"}.items():
                for expert in range(self.count):
                    yield TableEntry(
                        tensors={
                            f"{experts}.{expert}.{projection}_proj.{kind}": shape[:1] if suffix else shape
                        },
                        split=Split.ROWS if suffix else split,
                        megatron=f"mlp.experts.{projection}{suffix}",
                        sglang=f"{experts}.{served}_weight{suffix}",
                        transformers=f"{experts}.{projection}_proj{suffix}",
                        layer=layer,
                        expert=expert,
                        only_stacked=True,
                    )

    def training_problem(self, layout: Layout) -> str | None:
        if self.hidden % layout.etp:
            return f"parallel.etp={layout.etp} does not divide the experts' bias of size {self.hidden}"
        return super().training_problem(layout)

    def kept_activations(self, size: PassSize) -> float:
        """The clamped gate, its sigmoid, their product and the clamped up projection are kept too."""
        return super().kept_activations(size) + size.stream_tokens * self.active * 5 * self.width
