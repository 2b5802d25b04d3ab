"""The delta net in the local engine."""

from collections.abc import Sequence
from typing import ClassVar

import torch.nn.functional as F
from torch import Tensor

from megarl.compat.cpu_norm import rms_norm
from megarl.models.blocks.delta_net import log_decay
from megarl.models.blocks.delta_net.rule import chunked_delta_rule, delta_rule_step_
from megarl.models.blocks.local_base import ForwardPass, LocalBlock, RecurrentInputs


class LocalDeltaNet(LocalBlock):
    """Runs the chunked delta rule on prompts, and the one-token step when decoding."""

    linears: ClassVar = {
        "input": [f"linear_attn.in_proj_{name}" for name in ("qkv", "z", "b", "a", "qkvz", "ba")],
        "output": ["linear_attn.out_proj"],
    }

    def _compute(self, normed: Tensor, shared: ForwardPass) -> Tensor:
        block, module = self._block, self._layer.linear_attn
        channels, gate, rate, steps = block.split_projection(self.products["input"](normed))
        decay = log_decay(steps, module.A_log, module.dt_bias)
        scan = block.scan_with(chunked_delta_rule)
        inputs = RecurrentInputs(module.conv1d.weight, channels, (decay, rate.sigmoid()), scan, self._step)
        output = rms_norm(shared.attend.recur(self._number, inputs), module.norm.weight, self._eps)
        return self.products["output"](output.flatten(1) * F.silu(gate))

    def _step(self, convolved: Tensor, gates: Sequence[Tensor], states: Tensor) -> Tensor:
        return delta_rule_step_(self._block.inputs(convolved, gates), states)
