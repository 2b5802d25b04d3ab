"""Mamba-2 in training."""

from functools import partial
from typing import Any

from torch import Tensor

from megarl.distributed.layout import Layout
from megarl.kernels.selfcheck import FusionCheck
from megarl.models.blocks.mamba2 import Mamba2
from megarl.models.blocks.mamba2.rule import chunked_state_space, fused_state_space
from megarl.models.blocks.megatron_base import MegatronBlock, PackedTrees
from megarl.models.blocks.recurrent_mixer import RecurrentMixer, check_scan


class MegatronMamba2(MegatronBlock[Mamba2]):
    """Builds `MambaMixer`."""

    def submodules(self) -> dict[str, Any]:
        return MambaMixer.submodules(self.block, self.fusions)

    def fusion_checks(self, layout: Layout, has_cuda_kernels: bool) -> dict[str, FusionCheck]:
        check = partial(check_scan, fused_state_space, chunked_state_space, self.block.scanned_part(layout))
        return {"state_space": check} if has_cuda_kernels else {}


class MambaMixer(RecurrentMixer):
    """Mamba-2's module. TP gives a rank whole groups of heads, so its norm needs no other rank."""

    _block: Mamba2

    def _build(self, block: Mamba2) -> int:
        self._block = local = block.part(self._tp.size())
        self.linear_in = self._column_parallel(block.hidden, sum(block.projected))
        self.convolution = self._parameter(local.channels, 1, local.taps, split=True)
        self.convolution_bias = self._parameter(local.channels, split=True)
        self.log_rate, self.step_bias, self.skip = (
            self._parameter(local.heads, split=True) for _ in range(3)
        )
        self.group_norm = self._parameter(local.inner, split=True)
        return block.inner

    def _mix(self, hidden: Tensor, pack: PackedTrees) -> Tensor:
        block = self._block
        gate, channels, steps = self.linear_in(hidden)[0].squeeze(1).split(block.projected, 1)
        gates = block.gates(steps, self.log_rate, self.step_bias, self.skip)
        rule = fused_state_space if "state_space" in self._fusions else chunked_state_space
        scan = block.part(self._parts).scan_with(rule)
        output = self._recur(pack, scan, channels, gates, self.convolution, self.convolution_bias)
        return block.gated_norm(output, gate, self.group_norm, self.config.layernorm_epsilon)
