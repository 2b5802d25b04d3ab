"""The gated delta net (Yang et al., 2024)."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from megarl.batching.recurrence import ScanRule
from megarl.models.blocks.base import PassSize, RecurrentBlock
from megarl.models.blocks.delta_net.rule import DeltaInputs, DeltaRule
from megarl.models.entries import Shape, Split, TableEntry, single_tensor
from megarl.models.fields import Fields, not_implemented


@dataclass(frozen=True)
class DeltaNet(RecurrentBlock):
    """A linear-attention block: a short convolution, then the delta rule on a fixed-size state per head."""

    hidden: int
    key_heads: int
    value_heads: int  # a multiple of the key heads
    key_dim: int
    value_dim: int
    taps: int
    interleaved: bool = False  # the input projection's rows go key head by key head, as in Qwen3-Next

    @classmethod
    def of(cls, fields: Fields) -> "DeltaNet":
        if fields.linear_num_key_heads < 1:
            raise not_implemented(linear_num_key_heads=fields.linear_num_key_heads)
        if fields.linear_num_value_heads % fields.linear_num_key_heads:
            raise not_implemented(linear_num_value_heads=fields.linear_num_value_heads)
        return cls(
            hidden=fields.hidden_size,
            key_heads=fields.linear_num_key_heads,
            value_heads=fields.linear_num_value_heads,
            key_dim=fields.linear_key_head_dim,
            value_dim=fields.linear_value_head_dim,
            taps=fields.linear_conv_kernel_dim,
        )

    def part(self, parts: int) -> Self:
        return replace(self, key_heads=self.key_heads // parts, value_heads=self.value_heads // parts)

    @property
    def sections(self) -> tuple[int, int, int]:
        """The channels of the queries, keys and values, which pass the convolution together."""
        keys = self.key_heads * self.key_dim
        return keys, keys, self.value_heads * self.value_dim

    @property
    def projected(self) -> list[int]:
        """The widths of the input projection's outputs: channels, output gate, write rates and time steps."""
        return [self.channels, self.sections[2], self.value_heads, self.value_heads]

    def split_projection(self, projected: Tensor) -> Sequence[Tensor]:
        """Cuts the input projection's [tokens, outputs] into the four parts of `projected`."""
        if not self.interleaved:
            return projected.split_with_sizes(self.projected, 1)
        head = self.part(self.key_heads)
        fused = projected.split([sum(self.projected[:2]), 2 * self.value_heads], 1)
        qkvz, gates = (each.unflatten(1, (self.key_heads, -1)) for each in fused)
        *qkv, gate = (each.flatten(1) for each in qkvz.split([*head.sections, head.sections[2]], 2))
        return torch.cat(qkv, 1), gate, *(each.flatten(1) for each in gates.chunk(2, 2))

    @property
    def head_groups(self) -> int:  # type: ignore[override]
        return self.key_heads

    @property
    def state_shape(self) -> Shape:
        return self.value_heads, self.key_dim, self.value_dim

    def inputs(self, convolved: Tensor, gates: Sequence[Tensor]) -> DeltaInputs:
        """The rule's inputs, from the convolved [tokens, channels] and the pair of decay and rate."""
        query, key, value = convolved.split_with_sizes(self.sections, 1)
        query, key = (states.unflatten(1, (self.key_heads, self.key_dim)) for states in (query, key))
        return DeltaInputs(query, key, value.unflatten(1, (self.value_heads, self.value_dim)), *gates)

    def scan_with(self, rule: DeltaRule) -> ScanRule:
        return lambda convolved, gates, lengths, states: rule(self.inputs(convolved, gates), lengths, states)

    def entries(self, layer: int) -> Iterator[TableEntry]:
        def entry(name: str, shape: tuple[int, ...], split: Split, megatron: str) -> TableEntry:
            return single_tensor(f"linear_attn.{name}", shape, split, f"self_attention.{megatron}", layer)

        module, norm = f"model.layers.{layer}.linear_attn", "input_layernorm.weight"
        yield single_tensor(norm, (self.hidden,), Split.NONE, norm, layer)
        rows = dict(zip(("qkv", "z", "b", "a"), self.projected, strict=True))
        if self.interleaved:
            rows = {"qkvz": rows["qkv"] + rows["z"], "ba": rows["b"] + rows["a"]}
        apart = [name for name in rows if name in "ba"]
        yield TableEntry(
            tensors={f"{module}.in_proj_{name}.weight": (count, self.hidden) for name, count in rows.items()},
            split=Split.ROWS,
            megatron="self_attention.linear_in.weight",
            sglang=f"{module}.in_proj_qkvz.weight",
            sglang_apart={f"{module}.in_proj_{name}.weight": f"{module}.in_proj_ba.weight" for name in apart},
            layer=layer,
            sections=() if self.interleaved else self.sections,
        )
        convolution = entry("conv1d.weight", (self.channels, 1, self.taps), Split.ROWS, "convolution")
        yield replace(convolution, sections=self.sections)
        yield entry("A_log", (self.value_heads,), Split.ROWS, "log_rate")
        yield entry("dt_bias", (self.value_heads,), Split.ROWS, "step_bias")
        yield entry("norm.weight", (self.value_dim,), Split.NONE, "head_norm")
        yield entry("out_proj.weight", (self.hidden, self.sections[2]), Split.COLUMNS, "linear_proj.weight")

    def tp_problem(self, tp: int) -> str | None:
        return f"does not divide the delta net's {self.key_heads} key heads" if self.key_heads % tp else None

    @property
    def products_per_token(self) -> int:
        """The projections, and two reads and one write of the state."""
        return (sum(self.projected) + self.sections[2]) * self.hidden + 3 * self.sections[2] * self.key_dim

    def kept_activations(self, size: PassSize) -> float:
        """The projection, three stages of the convolution, the gated norm, and what the rule keeps."""
        values = self.sections[2]
        in_rule = 2 if size.is_fused else 16 * 4 / size.width  # the torch reference keeps fp32 copies
        copies = 4 + size.norm_copies + in_rule
        per_token = sum(self.projected) + 3 * self.channels + copies * values
        return size.normed_input(self.hidden) + size.tokens * per_token / size.layout.tp

    def working_activations(self, size: PassSize) -> float:
        return size.tokens * 3 * self.channels / size.layout.tp


def log_decay(steps: Tensor, log_rate: Tensor, step_bias: Tensor) -> Tensor:
    """The log of the share of its state that a head keeps at each token, [tokens, heads] in fp32."""
    return -log_rate.float().exp() * F.softplus(steps.float() + step_bias.float())
