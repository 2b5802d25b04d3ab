from typing import ClassVar

from megarl.models.blocks.local_base import LocalBlock, RecurrentInputs
from tests.support.leaky_sum import scan


class LocalLeakySum(LocalBlock):
    linears: ClassVar = {"input": ["mixer.value", "mixer.gate"], "output": ["mixer.output"]}

    def _compute(self, normed, shared):
        values, gates = self.products["input"](normed).chunk(2, 1)
        inputs = RecurrentInputs(self._layer.mixer.convolution.weight, values, [gates.sigmoid()], scan, step)
        return self.products["output"](shared.attend.recur(self._number, inputs))


def step(convolved, gates, states):
    return states.mul_(gates[0]).add_(convolved).clone()
