"""Assigns samples to optimizer steps, DP ranks and micro-batches, from lengths alone.

Samples stay in order throughout, so every assignment is a range and neighbours, which share a
prompt, tend to stay together. Every rank derives the same plan without communicating.
"""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from megarl.samples import Integers, SampleIndex


@dataclass(frozen=True)
class Limits:
    dp: int
    micro_batch_tokens: int
    prompts_per_update: int | None = None
    share_prefixes: bool = True
    multiple: int = 1  # the number of micro-batches must be a multiple of this
    attention_parity: float = 4096  # the context length at which attention doubles a token's cost


@dataclass(frozen=True)
class PlannedUpdate:
    samples: range  # of the whole optimizer step, on all ranks
    micro_batches: tuple[range, ...]  # of this rank; an empty one is padding


def plan_updates(index: SampleIndex, limits: Limits, dp_rank: int) -> list[PlannedUpdate]:
    """An episode stays on one rank. A sample over the token budget gets a micro-batch of its own."""
    packer = _Packer(index, limits.share_prefixes)
    groups = int(index.group[-1]) + 1
    firsts = np.searchsorted(index.group, np.arange(0, groups, limits.prompts_per_update or groups))
    cost = packer.added * (1 + (index.length - packer.added / 2) / limits.attention_parity)
    updates = []
    for start, stop in pairwise([*firsts.tolist(), len(index)]):
        cuts = start + _balanced_cuts(cost[start:stop], index.episode[start:stop], limits.dp)
        shares = [range(*ends) for ends in pairwise(cuts.tolist())]
        count = max(len(packer.fill(share, limits.micro_batch_tokens)) for share in shares)
        count += -count % limits.multiple
        own = packer.spread(shares[dp_rank], count, limits.micro_batch_tokens)
        updates.append(PlannedUpdate(range(start, stop), (*own, *[range(0)] * (count - len(own)))))
    return updates


def _balanced_cuts(cost: np.ndarray, episode: Integers, parts: int) -> Integers:
    """[parts + 1] The episode boundaries nearest to equal shares of the cost."""
    boundaries = np.append(np.flatnonzero(np.diff(episode, prepend=-1)), len(cost))
    reached = np.append(0, np.cumsum(cost))[boundaries]
    midpoints = (reached[:-1] + reached[1:]) / 2
    starts = boundaries[np.searchsorted(midpoints, reached[-1] * np.arange(parts) / parts)]
    return np.append(starts, len(cost))


class _Packer:
    def __init__(self, index: SampleIndex, share_prefixes: bool) -> None:
        self.added = index.length - index.shared * share_prefixes  # when its neighbour is in the pack
        opens_group = np.diff(index.group, prepend=-1) != 0
        group_tokens = np.bincount(index.group, self.added)[index.group]
        self._length: list[int] = index.length.tolist()
        self._added: list[int] = self.added.tolist()
        self._whole_group: list[float] = (group_tokens * (opens_group & share_prefixes)).tolist()

    def fill(self, samples: range, budget: int) -> list[range]:
        """As few micro-batches as greed finds. A group that fits into one is not split."""
        starts: list[int] = []
        used = 0
        for sample in samples:
            whole = self._whole_group[sample]
            if not starts or used + (whole if 0 < whole <= budget else self._added[sample]) > budget:
                starts.append(sample)
                used = self._length[sample]
            else:
                used += self._added[sample]
        return [range(*ends) for ends in pairwise([*starts, samples.stop])]

    def spread(self, samples: range, count: int, budget: int) -> list[range]:
        """At most `count` micro-batches, evened out by finding a small budget that still suffices."""
        too_small, enough = 0, budget
        while enough - too_small > max(1, enough // 64):
            middle = (too_small + enough) // 2
            if len(self.fill(samples, middle)) <= count:
                enough = middle
            else:
                too_small = middle
        return self.fill(samples, enough)
