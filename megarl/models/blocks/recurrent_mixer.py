"""What recurrent blocks share in training: their exchange under CP, and the check of a fused scan."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from torch import Tensor

from megarl.batching.prefix_trees import Partition, build_prefix_trees
from megarl.batching.recurrence import Recurrence, ScanRule
from megarl.batching.selfcheck import CHECKED_SEQUENCES
from megarl.kernels.selfcheck import compare_with_fp32
from megarl.models.blocks.base import RecurrentBlock
from megarl.models.blocks.megatron_base import Mixer, PackedTrees


class RecurrentMixer(Mixer):
    """A recurrent block's module. Under CP, all-to-alls give a rank all tokens of some heads, and back."""

    _block: RecurrentBlock  # this TP rank's part

    @property
    def _parts(self) -> int:
        """CP splits the heads into this many parts. With more CP ranks, several compute the same part."""
        return math.gcd(self._block.head_groups, self._cp.size())

    def _recur(
        self,
        pack: PackedTrees,
        scan: ScanRule,
        channels: Tensor,
        gates: Sequence[Tensor],
        weight: Tensor,
        bias: Tensor | None = None,
    ) -> Tensor:
        """Convolves and scans this rank's tokens. `scan` is that of one of the `_parts`."""
        recurrence, sections = pack.recurrences[self._block.taps], self._block.sections
        if self._cp.size() == 1:
            return recurrence.scan(scan, recurrence.convolve(channels, weight, bias), gates)[0]
        channels, part = self._for_all_tokens(channels, sections), self._cp.rank() % self._parts
        gates = [self._for_all_tokens(gate, gate.shape[1:]) for gate in gates]
        weight = self._by_part(weight[:, 0].T, sections)[part].T[:, None]
        bias = None if bias is None else self._by_part(bias[None], sections)[part, 0]
        output, _ = recurrence.scan(scan, recurrence.convolve(channels, weight, bias), gates)
        return self._for_all_heads(output)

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


def check_scan(rule: Any, reference: Any, block: Any, dtype: torch.dtype, device: torch.device) -> None:
    """Raises unless a block's `rule` agrees with its `reference` on prefix trees, also in the gradients."""
    parents = build_prefix_trees(CHECKED_SEQUENCES, True, Partition(), device)[0].parents
    recurrence = Recurrence(parents, 1, device)

    def run(rule: Any, channels: Tensor, step: Tensor, rate: Tensor) -> Tensor:
        decay = -F.softplus(step.float() - 3)  # slow, so that a state matters long after a fork
        return recurrence.scan(block.scan_with(rule), channels, (decay, rate.sigmoid()))[0]

    gates = (len(parents), block.state_shape[0])
    shapes = {"input": (len(parents), block.channels), "decay": gates, "rate": gates}
    compare_with_fp32(partial(run, rule), partial(run, reference), shapes, dtype, device)
