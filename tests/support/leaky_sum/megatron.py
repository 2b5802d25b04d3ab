from megarl.models.blocks.megatron_base import MegatronBlock, Mixer
from tests.support.leaky_sum import scan


class MegatronLeakySum(MegatronBlock):
    def submodules(self):
        return LeakySumMixer.submodules(self.block, self.fusions)


class LeakySumMixer(Mixer):
    def _build(self, block):
        self.value, self.gate = (self._column_parallel(block.hidden, block.width) for _ in range(2))
        self.convolution = self._parameter(block.width // self._tp.size(), 1, block.taps, split=True)
        return block.width

    def _mix(self, hidden, pack):
        values, gates = (linear(hidden)[0].squeeze(1) for linear in (self.value, self.gate))
        recurrence = pack.recurrences[self.convolution.shape[2]]
        return recurrence.scan(scan, recurrence.convolve(values, self.convolution), [gates.sigmoid()])[0]
