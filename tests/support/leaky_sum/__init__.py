"""A made-up recurrent block, as one package: each channel is a sum of its past that leaks at a gated rate.

state = sigmoid(gate(x)) * state + silu(convolution(value(x)))
"""

from dataclasses import dataclass, replace

import torch

from megarl.models.blocks.base import RecurrentBlock
from megarl.models.entries import Split, single_tensor


@dataclass(frozen=True)
class LeakySum(RecurrentBlock):
    hidden: int
    width: int
    taps: int

    @property
    def sections(self):
        return (self.width,)

    @property
    def state_shape(self):
        return (self.width,)

    def part(self, parts):
        return replace(self, width=self.width // parts)

    def entries(self, layer):
        def own(name, shape, split, megatron):
            return single_tensor(f"mixer.{name}.weight", shape, split, f"self_attention.{megatron}", layer)

        norm = "input_layernorm.weight"
        yield single_tensor(norm, (self.hidden,), Split.NONE, norm, layer)
        yield own("value", (self.width, self.hidden), Split.ROWS, "value.weight")
        yield own("gate", (self.width, self.hidden), Split.ROWS, "gate.weight")
        yield own("convolution", (self.width, 1, self.taps), Split.ROWS, "convolution")
        yield own("output", (self.hidden, self.width), Split.COLUMNS, "linear_proj.weight")

    def tp_problem(self, tp):
        return f"does not divide the width of {self.width}" if self.width % tp else None

    @property
    def products_per_token(self):
        return 3 * self.width * self.hidden

    def kept_activations(self, size):
        return size.normed_input(self.hidden) + self.working_activations(size)

    def working_activations(self, size):
        return 5 * size.tokens * self.width / size.layout.tp


def scan(convolved, gates, lengths, states):
    states = convolved.new_zeros(len(lengths), convolved.shape[1]) if states is None else states
    outputs, last = [], []
    for values, rates, state in zip(convolved.split(lengths), gates[0].split(lengths), states, strict=True):
        for value, rate in zip(values, rates, strict=True):
            outputs.append(state := rate * state + value)
        last.append(state)
    return torch.stack(outputs), torch.stack(last)
