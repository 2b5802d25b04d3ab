"""Mamba-2 in the local engine."""

from collections.abc import Sequence
from typing import ClassVar

from torch import Tensor

from megarl.models.blocks.local_base import ForwardPass, LocalBlock, RecurrentInputs
from megarl.models.blocks.mamba2.rule import chunked_state_space, state_space_step_


class LocalMamba2(LocalBlock):
    """Runs the chunked recurrence on prompts, and the one-token step when decoding."""

    linears: ClassVar = {"input": ["mixer.in_proj"], "output": ["mixer.out_proj"]}
    norm = "norm"

    def _compute(self, normed: Tensor, shared: ForwardPass) -> Tensor:
        block, module = self._block, self._layer.mixer
        gate, channels, steps = self.products["input"](normed).split_with_sizes(block.projected, 1)
        gates = block.gates(steps, module.A_log, module.dt_bias, module.D)
        scan, convolution = block.scan_with(chunked_state_space), module.conv1d
        inputs = RecurrentInputs(convolution.weight, channels, gates, scan, self._step, convolution.bias)
        output = shared.attend.recur(self._number, inputs)
        return self.products["output"](block.gated_norm(output, gate, module.norm.weight, self._eps))

    def _step(self, convolved: Tensor, gates: Sequence[Tensor], states: Tensor) -> Tensor:
        return state_space_step_(self._block.inputs(convolved, gates), states)
