"""Mamba-2 (Dao and Gu, 2024), as Nemotron-H has it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch.nn.functional as F
from torch import Tensor

from megarl.batching.recurrence import ScanRule
from megarl.compat.cpu_norm import rms_norm
from megarl.models.blocks.base import PassSize, RecurrentBlock
from megarl.models.blocks.mamba2.rule import SpaceInputs, SpaceRule
from megarl.models.entries import Shape, Split, TableEntry, single_tensor
from megarl.models.fields import Fields, not_implemented


@dataclass(frozen=True)
class Mamba2(RecurrentBlock):
    """A state-space block: a short convolution, then a state for each head that decays at a learnt rate."""

    hidden: int
    heads: int
    head_dim: int
    head_groups: int  # the heads of a group share their keys and queries, which the paper calls B and C
    state_size: int
    taps: int

    @classmethod
    def of(cls, fields: Fields) -> "Mamba2":
        fields.require("mamba_hidden_act", "silu")
        # `time_step_min` is for initial values. transformers alone also takes it as a limit, in prefill only.
        if list(fields.time_step_limit) != [0, math.inf]:
            raise not_implemented(time_step_limit=fields.time_step_limit)
        if fields.n_groups < 1 or fields.mamba_num_heads % fields.n_groups:
            raise not_implemented(n_groups=fields.n_groups)
        return cls(
            hidden=fields.hidden_size,
            heads=fields.mamba_num_heads,
            head_dim=fields.mamba_head_dim,
            head_groups=fields.n_groups,
            state_size=fields.ssm_state_size,
            taps=fields.conv_kernel,
        )

    def part(self, parts: int) -> Self:
        return replace(self, heads=self.heads // parts, head_groups=self.head_groups // parts)

    @property
    def inner(self) -> int:
        return self.heads * self.head_dim

    @property
    def sections(self) -> tuple[int, int, int]:
        """The channels of the values, keys and queries."""
        keys = self.head_groups * self.state_size
        return self.inner, keys, keys

    @property
    def projected(self) -> list[int]:
        """The widths of the input projection's outputs: output gate, channels and time steps."""
        return [self.inner, self.channels, self.heads]

    @property
    def state_shape(self) -> Shape:
        return self.heads, self.state_size, self.head_dim

    def gates(self, steps: Tensor, log_rate: Tensor, step_bias: Tensor, skip: Tensor) -> Sequence[Tensor]:
        """Each token's log decay, time step and weight of the skip connection, [tokens, heads] in fp32."""
        steps = F.softplus(steps.float() + step_bias.float())
        return -log_rate.float().exp() * steps, steps, skip.float().expand_as(steps)

    def inputs(self, convolved: Tensor, gates: Sequence[Tensor]) -> SpaceInputs:
        value, key, query = convolved.split_with_sizes(self.sections, 1)
        query, key = (each.unflatten(1, (self.head_groups, self.state_size)) for each in (query, key))
        return SpaceInputs(query, key, value.unflatten(1, (self.heads, self.head_dim)), *gates)

    def scan_with(self, rule: SpaceRule) -> ScanRule:
        return lambda convolved, gates, lengths, states: rule(self.inputs(convolved, gates), lengths, states)

    def gated_norm(self, output: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Gates the scan's `output`, and then normalises each group of heads. Returns [tokens, inner]."""
        groups = (output.flatten(1).float() * F.silu(gate.float())).unflatten(1, (self.head_groups, -1))
        return rms_norm(groups, groups.new_ones(groups.shape[2]), eps).flatten(1).to(gate.dtype) * weight

    def entries(self, layer: int) -> Iterator[TableEntry]:
        def entry(name: str, shape: Shape, megatron: str, *sections: int) -> TableEntry:
            split = Split.COLUMNS if name == "out_proj.weight" else Split.ROWS
            whole = single_tensor(f"mixer.{name}", shape, split, f"self_attention.{megatron}", layer)
            return replace(whole, sections=sections)

        yield single_tensor("norm.weight", (self.hidden,), Split.NONE, "input_layernorm.weight", layer)
        rows = (self.inner, *self.sections, self.heads)
        yield entry("in_proj.weight", (sum(rows), self.hidden), "linear_in.weight", *rows)
        yield entry("conv1d.weight", (self.channels, 1, self.taps), "convolution", *self.sections)
        yield entry("conv1d.bias", (self.channels,), "convolution_bias", *self.sections)
        # SGLang keeps -exp(A_log), which its loader computes.
        yield replace(entry("A_log", (self.heads,), "log_rate"), sglang=f"model.layers.{layer}.mixer.A")
        yield entry("dt_bias", (self.heads,), "step_bias")
        yield entry("D", (self.heads,), "skip")
        yield entry("norm.weight", (self.inner,), "group_norm")
        output = entry("out_proj.weight", (self.hidden, self.inner), "linear_proj.weight")
        yield replace(output, takes_adapter=False)  # PEFT refuses an adapter that has it

    def tp_problem(self, tp: int) -> str | None:
        groups = self.head_groups
        return f"does not divide Mamba-2's {groups} groups of heads" if groups % tp else None

    @property
    def products_per_token(self) -> int:
        """The projections, and one read and one write of the state."""
        return (sum(self.projected) + self.inner) * self.hidden + 2 * self.inner * self.state_size

    def kept_activations(self, size: PassSize) -> float:
        """The projection, three stages of the convolution, the fp32 gated norm, and what the rule keeps."""
        in_fp32, keys = 4 / size.width, self.heads * self.state_size
        in_rule = 2 * keys + 2 * self.inner if size.is_fused else in_fp32 * (4 * keys + 8 * self.inner)
        per_token = sum(self.projected) + 3 * self.channels + (4 * in_fp32 + 2) * self.inner + in_rule
        return size.normed_input(self.hidden) + size.tokens * per_token / size.layout.tp

    def working_activations(self, size: PassSize) -> float:
        return size.tokens * (3 * self.channels + 2 * self.heads * self.state_size) / size.layout.tp
