"""A short convolution and a recurrence along every path of a forest, with each token computed once.

The forest is cut at its forks into *runs*. A run starts from the last state of the run before it, and its
convolution from the last inputs on its path. Runs that have passed as many forks form a *level*, one call.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from megarl.samples import Integers

ScanRule = Callable[[Tensor, Sequence[Tensor], Sequence[int], Tensor | None], tuple[Tensor, Tensor]]
"""A recurrence over sequences that are laid end to end. It returns their outputs and their last states.

It takes the convolved [tokens, channels], the block's gates, the lengths from the longest down, and the
first states or None.
"""


@dataclass(frozen=True)
class _Level:
    lengths: list[int]  # of its runs, from the longest down
    parents: Tensor  # [runs] among the level before


class Recurrence:
    """Made once for a micro-batch."""

    def __init__(
        self,
        parents: Integers,
        taps: int,
        device: torch.device,
        rows: Integers | None = None,
        kept: Sequence[int] = (),
    ) -> None:
        """`parents` [tokens] has the earlier token that each follows, or -1.

        `rows` says where each token lies in the tensors, if not in order. `kept` are the tokens after which
        the state is wanted.
        """
        self._device, count = device, len(parents)
        rows = np.arange(count) if rows is None else rows
        starts, lengths = _runs(parents, kept)
        run_of = np.repeat(np.arange(len(starts)), lengths)
        before = np.where(parents[starts] < 0, -1, run_of[parents[starts]])
        depths = np.zeros(len(starts), np.int64)
        for run in np.flatnonzero(before >= 0):
            depths[run] = depths[before[run]] + 1
        runs = np.lexsort((-lengths, depths))
        places = np.argsort(runs)  # of each run, among those of all levels

        self._levels, first = [], 0
        for members in np.split(runs, np.flatnonzero(np.diff(depths[runs])) + 1):
            self._levels.append(
                _Level(lengths[members].tolist(), self._indices(places[before[members]] - first))
            )
            first = places[members[0]]
        self._kept = self._indices(places[run_of[list(kept)]])

        order = np.concatenate([np.arange(starts[run], starts[run] + lengths[run]) for run in runs])
        self._order, self._restored = self._indices(rows[order]), self._indices(np.argsort(rows[order]))
        # For the convolution, each run stands behind the inputs that precede it.
        context = earlier_tokens(parents, parents[starts[runs]], taps - 1)
        opens = np.cumsum(lengths[runs]) - lengths[runs]
        read = np.insert(order, np.repeat(opens, taps - 1), context.ravel())
        self._read = self._indices(np.where(read < 0, count + taps - 1 + read, rows[np.maximum(read, 0)]))
        self._outputs = self._indices(
            np.arange(count) + (taps - 1) * np.repeat(np.arange(len(runs)), lengths[runs])
        )

    def convolve(self, inputs: Tensor, weight: Tensor, before: Tensor | None = None) -> Tensor:
        """[tokens, channels] in the order that `scan` takes. `weight` is [channels, 1, taps].

        `before` [taps - 1, channels] precedes every root, in the place of zeros.
        """
        before = inputs.new_zeros(weight.shape[2] - 1, len(weight)) if before is None else before
        read = torch.cat([inputs, before]).index_select(0, self._read)
        # As an image with its channels last, it is convolved where it lies.
        image = read[None, None].permute(0, 3, 1, 2)
        convolved = F.conv2d(image, weight[:, :, None], groups=len(weight)).permute(0, 2, 3, 1)
        return F.silu(convolved.reshape(-1, len(weight)).index_select(0, self._outputs))

    def scan(
        self, rule: ScanRule, convolved: Tensor, gates: Sequence[Tensor], states: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The outputs [tokens, ...] and the kept states.

        Each of `gates` is [tokens, ...]. `states` are those from which the roots start.
        """
        sizes = [sum(level.lengths) for level in self._levels]
        by_level = [gate.index_select(0, self._order).split(sizes) for gate in gates]
        outputs: list[Tensor] = []
        last: list[Tensor] = []
        for number, (level, own) in enumerate(zip(self._levels, convolved.split(sizes), strict=True)):
            if number:
                states = last[-1].index_select(0, level.parents)
            output, ended = rule(own, [gate[number] for gate in by_level], level.lengths, states)
            outputs.append(output)
            last.append(ended)
        kept = torch.cat(last)[self._kept] if len(self._kept) else last[0][:0]
        return torch.cat(outputs).index_select(0, self._restored), kept

    def _indices(self, values: Integers) -> Tensor:
        return torch.from_numpy(values.astype(np.int64)).to(self._device, non_blocking=True)


def earlier_tokens(parents: Integers, last: Integers, count: int) -> Integers:
    """[len(last), count] The path's tokens up to each of `last`. Those before a root are ..., -2, -1."""
    found = np.empty((len(last), count), np.int64)
    for column in reversed(range(count)):
        found[:, column] = last
        last = np.where(last < 0, last - 1, parents[np.maximum(last, 0)])
    return found


def _runs(parents: Integers, kept: Sequence[int]) -> tuple[Integers, Integers]:
    """Their first tokens and their lengths."""
    jumps = np.flatnonzero((parents != np.arange(len(parents)) - 1) | (parents < 0))
    cuts = np.unique(
        np.concatenate([jumps, parents[jumps] + 1, np.array(kept, np.int64) + 1, [len(parents)]])
    )
    return cuts[:-1], np.diff(cuts)
