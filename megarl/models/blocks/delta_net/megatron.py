"""The delta net in training, and the start-up check of its fused kernel."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from torch import Tensor

from megarl.batching.prefix_trees import Partition, build_prefix_trees
from megarl.batching.recurrence import Recurrence
from megarl.batching.selfcheck import CHECKED_SEQUENCES
from megarl.compat.cpu_norm import rms_norm
from megarl.distributed.layout import Layout
from megarl.kernels.selfcheck import FusionCheck, compare_with_fp32
from megarl.models.blocks.delta_net import DeltaNet, log_decay
from megarl.models.blocks.delta_net.rule import DeltaRule, chunked_delta_rule, fused_delta_rule
from megarl.models.blocks.megatron_base import MegatronBlock, Mixer, PackedTrees, summing_gradient


class MegatronDeltaNet(MegatronBlock[DeltaNet]):
    """Builds `GatedDeltaNet`."""

    def submodules(self) -> dict[str, Any]:
        return GatedDeltaNet.submodules(self.block, self.fusions)

    def fusion_checks(self, layout: Layout, has_cuda_kernels: bool) -> dict[str, FusionCheck]:
        local = self.block.part(layout.tp)
        local = local.part(math.gcd(local.key_heads, layout.cp))
        return {"delta_rule": partial(check_delta_rule, fused_delta_rule, local)} if has_cuda_kernels else {}


class GatedDeltaNet(Mixer):
    """The delta net's module. Under CP, all-to-alls give a rank all tokens of some heads, and back."""

    def _build(self, block: DeltaNet) -> int:
        self._block = local = block.part(self._tp.size())
        # CP splits the heads into this many parts. With more CP ranks, several compute the same part.
        self._parts = math.gcd(local.key_heads, self._cp.size())
        self.linear_in = self._column_parallel(block.hidden, sum(block.projected))
        self.convolution = self._parameter(sum(local.sections), 1, local.taps, split=True)
        self.log_rate = self._parameter(local.value_heads, split=True)
        self.step_bias = self._parameter(local.value_heads, split=True)
        self.head_norm = self._parameter(local.value_dim, split=False)
        return block.sections[2]

    def _mix(self, hidden: Tensor, pack: PackedTrees) -> Tensor:
        block, weight, recurrence = self._block, self.convolution, pack.recurrences[self._block.taps]
        channels, gate, rate, steps = self.linear_in(hidden)[0].squeeze(1).split(block.projected, 1)
        decay, rate = log_decay(steps, self.log_rate, self.step_bias), rate.sigmoid()
        if self._cp.size() > 1:
            channels = self._for_all_tokens(channels, block.sections)
            decay, rate = (self._for_all_tokens(values, [block.value_heads]) for values in (decay, rate))
            weight = self._by_part(weight[:, 0].T, block.sections)[self._cp.rank() % self._parts].T[:, None]
        rule = fused_delta_rule if "delta_rule" in self._fusions else chunked_delta_rule
        scan = block.part(self._parts).scan_with(rule)
        output, _ = recurrence.scan(scan, recurrence.convolve(channels, weight), (decay, rate))
        if self._cp.size() > 1:
            output = self._for_all_heads(output)
        norm = self.head_norm
        if not self.config.sequence_parallel:  # the replicated weight sees only this rank's heads
            norm = summing_gradient(norm)
        return rms_norm(output, norm, self.config.layernorm_epsilon) * F.silu(gate).view_as(output)

    def _by_part(self, values: Tensor, sections: Sequence[int]) -> Tensor:
        """Returns [parts, rows, columns / parts], where each part has its share of every column section."""
        shares = [section.unflatten(1, (self._parts, -1)) for section in values.split_with_sizes(sections, 1)]
        return torch.cat(shares, 2).transpose(0, 1)

    def _for_all_tokens(self, values: Tensor, sections: Sequence[int]) -> Tensor:
        by_rank = self._by_part(values, sections).repeat(self._cp.size() // self._parts, 1, 1)
        return tensor_parallel.all_to_all(self._cp, by_rank).flatten(0, 1)

    def _for_all_heads(self, output: Tensor) -> Tensor:
        by_rank = tensor_parallel.all_to_all(self._cp, output.unflatten(0, (self._cp.size(), -1)))
        return by_rank.split(self._parts)[self._cp.rank() // self._parts].transpose(0, 1).flatten(1, 2)


def check_delta_rule(rule: DeltaRule, block: DeltaNet, dtype: torch.dtype, device: torch.device) -> None:
    """Raises unless `rule` agrees with the torch reference on prefix trees, in outputs and gradients."""
    parents = build_prefix_trees(CHECKED_SEQUENCES, True, Partition(), device)[0].parents
    recurrence = Recurrence(parents, 1, device)

    def run(rule: DeltaRule, channels: Tensor, step: Tensor, rate: Tensor) -> Tensor:
        decay = -F.softplus(step.float() - 3)  # slow, so that a state matters long after a fork
        return recurrence.scan(block.scan_with(rule), channels, (decay, rate.sigmoid()))[0]

    gates = (len(parents), block.value_heads)
    shapes = {"input": (len(parents), block.channels), "decay": gates, "rate": gates}
    compare_with_fp32(partial(run, rule), partial(run, chunked_delta_rule), shapes, dtype, device)
