"""Runs a short convolution and a recurrence along every path of prefix trees, computing each token once.

The trees are cut at their forks into *runs*. A run starts from the last state of its parent run, and its
convolution from the last inputs on its path. Runs at the same depth form a *level*, which takes one call.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from megarl.samples import Integers

ScanRule = Callable[[Tensor, Sequence[Tensor], Sequence[int], Tensor | None], tuple[Tensor, Tensor]]
"""A recurrence over concatenated sequences. It returns their outputs and their final states.

It takes the convolved [tokens, channels], the block's gates, the lengths in descending order, and the
initial states or None.
"""


@dataclass(frozen=True)
class _Level:
    lengths: list[int]  # of its runs, in descending order
    parents: Tensor  # [runs] each run's parent, as an index into the level before


class Recurrence:
    """The indices that run a convolution of `taps` inputs and a scan over one micro-batch's prefix trees.

    `parents` [tokens] is the token that each token follows, or -1. `rows` is each token's row in the tensors,
    if they are in another order. `scan` returns the states after the tokens in `kept`.
    """

    def __init__(
        self,
        parents: Integers,
        taps: int,
        device: torch.device,
        rows: Integers | None = None,
        kept: Sequence[int] = (),
    ) -> None:
        self._device, count = device, len(parents)
        rows = np.arange(count) if rows is None else rows
        starts, lengths = _runs(parents, kept)
        run_of = np.repeat(np.arange(len(starts)), lengths)
        before = np.where(parents[starts] < 0, -1, run_of[parents[starts]])
        depths = np.zeros(len(starts), np.int64)
        for run in np.flatnonzero(before >= 0):
            depths[run] = depths[before[run]] + 1
        runs = np.lexsort((-lengths, depths))
        places = np.argsort(runs)  # each run's position in `runs`

        self._levels, first = [], 0
        for members in np.split(runs, np.flatnonzero(np.diff(depths[runs])) + 1):
            parent_runs = self._indices(places[before[members]] - first)
            self._levels.append(_Level(lengths[members].tolist(), parent_runs))
            first = places[members[0]]
        self._kept = self._indices(places[run_of[list(kept)]])

        order = np.concatenate([np.arange(starts[run], starts[run] + lengths[run]) for run in runs])
        self._order, self._restored = self._indices(rows[order]), self._indices(np.argsort(rows[order]))
        # For the convolution, each run is preceded by the last `taps - 1` inputs on its path.
        context = earlier_tokens(parents, parents[starts[runs]], taps - 1)
        opens = np.cumsum(lengths[runs]) - lengths[runs]
        read = np.insert(order, np.repeat(opens, taps - 1), context.ravel())
        self._read = self._indices(np.where(read < 0, count + taps - 1 + read, rows[np.maximum(read, 0)]))
        run_numbers = np.repeat(np.arange(len(runs)), lengths[runs])
        self._outputs = self._indices(np.arange(count) + (taps - 1) * run_numbers)

    def convolve(
        self, inputs: Tensor, weight: Tensor, bias: Tensor | None = None, before: Tensor | None = None
    ) -> Tensor:
        """Returns the SiLU of the causal convolution, [tokens, channels] in the order that `scan` takes.

        `weight` is [channels, 1, taps]. `before` [taps - 1, channels] precedes every root, instead of zeros.
        """
        before = inputs.new_zeros(weight.shape[2] - 1, len(weight)) if before is None else before
        read = torch.cat([inputs, before]).index_select(0, self._read)
        # Viewed as a channels-last image, the input is convolved without a transposing copy.
        image = read[None, None].permute(0, 3, 1, 2)
        convolved = F.conv2d(image, weight[:, :, None], bias, groups=len(weight)).permute(0, 2, 3, 1)
        return F.silu(convolved.reshape(-1, len(weight)).index_select(0, self._outputs))

    def scan(
        self, rule: ScanRule, convolved: Tensor, gates: Sequence[Tensor], states: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Returns the outputs [tokens, ...] and the states after the `kept` tokens.

        Each of `gates` is [tokens, ...]. `states` are the roots' initial states.
        """
        sizes = [sum(level.lengths) for level in self._levels]
        by_level = [gate.index_select(0, self._order).split(sizes) for gate in gates]
        outputs: list[Tensor] = []
        last: list[Tensor] = []
        for number, (level, inputs) in enumerate(zip(self._levels, convolved.split(sizes), strict=True)):
            if number:
                states = last[-1].index_select(0, level.parents)
            output, final = rule(inputs, [gate[number] for gate in by_level], level.lengths, states)
            outputs.append(output)
            last.append(final)
        kept = torch.cat(last)[self._kept] if len(self._kept) else last[0][:0]
        return torch.cat(outputs).index_select(0, self._restored), kept

    def _indices(self, values: Integers) -> Tensor:
        return torch.from_numpy(values.astype(np.int64)).to(self._device, non_blocking=True)


def earlier_tokens(parents: Integers, last: Integers, count: int) -> Integers:
    """[len(last), count] The tokens on the path up to each of `last`. Before a root come ..., -2, -1."""
    tokens = np.empty((len(last), count), np.int64)
    for column in reversed(range(count)):
        tokens[:, column] = last
        last = np.where(last < 0, last - 1, parents[np.maximum(last, 0)])
    return tokens


def _runs(parents: Integers, kept: Sequence[int]) -> tuple[Integers, Integers]:
    """Cuts the trees at each fork and after each `kept` token. Returns the runs' starts and lengths."""
    jumps = np.flatnonzero((parents != np.arange(len(parents)) - 1) | (parents < 0))
    after_kept = np.array(kept, np.int64) + 1
    cuts = np.unique(np.concatenate([jumps, parents[jumps] + 1, after_kept, [len(parents)]]))
    return cuts[:-1], np.diff(cuts)
