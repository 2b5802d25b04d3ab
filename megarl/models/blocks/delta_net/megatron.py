"""The delta net in training."""

from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from megarl.compat.cpu_norm import rms_norm
from megarl.distributed.layout import Layout
from megarl.kernels.selfcheck import FusionCheck
from megarl.models.blocks.delta_net import DeltaNet, log_decay
from megarl.models.blocks.delta_net.rule import chunked_delta_rule, fused_delta_rule
from megarl.models.blocks.megatron_base import MegatronBlock, PackedTrees, summing_gradient
from megarl.models.blocks.recurrent_mixer import RecurrentMixer, check_scan


class MegatronDeltaNet(MegatronBlock[DeltaNet]):
    """Builds `GatedDeltaNet`."""

    def submodules(self) -> dict[str, Any]:
        return GatedDeltaNet.submodules(self.block, self.fusions)

    def fusion_checks(self, layout: Layout, has_cuda_kernels: bool) -> dict[str, FusionCheck]:
        check = partial(check_scan, fused_delta_rule, chunked_delta_rule, self.block.scanned_part(layout))
        return {"delta_rule": check} if has_cuda_kernels else {}


class GatedDeltaNet(RecurrentMixer):
    """The delta net's module."""

    _block: DeltaNet

    def _build(self, block: DeltaNet) -> int:
        self._block = local = block.part(self._tp.size())
        self.linear_in = self._column_parallel(block.hidden, sum(block.projected))
        self.convolution = self._parameter(sum(local.sections), 1, local.taps, split=True)
        self.log_rate = self._parameter(local.value_heads, split=True)
        self.step_bias = self._parameter(local.value_heads, split=True)
        self.head_norm = self._parameter(local.value_dim, split=False)
        return block.sections[2]

    def _mix(self, hidden: Tensor, pack: PackedTrees) -> Tensor:
        channels, gate, rate, steps = self._block.split_projection(self.linear_in(hidden)[0].squeeze(1))
        gates = log_decay(steps, self.log_rate, self.step_bias), rate.sigmoid()
        rule = fused_delta_rule if "delta_rule" in self._fusions else chunked_delta_rule
        scan = self._block.part(self._parts).scan_with(rule)
        output = self._recur(pack, scan, channels, gates, self.convolution)
        norm = self.head_norm
        if not self.config.sequence_parallel:  # the replicated weight sees only this rank's heads
            norm = summing_gradient(norm)
        return rms_norm(output, norm, self.config.layernorm_epsilon) * F.silu(gate).view_as(output)
