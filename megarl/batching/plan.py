"""Assigns samples to optimizer steps, DP ranks and micro-batches, from lengths alone.

Samples stay in order throughout, so neighbours, which share a prompt, tend to stay together.
Every rank derives the same plan without communicating.
"""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from megarl.samples import Floats, Integers, SampleIndex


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
    samples: range  # of the whole optimizer step, on all ranks, with those that are skipped
    micro_batches: tuple[list[int], ...]  # of this rank; an empty one is padding


def plan_updates(
    index: SampleIndex, limits: Limits, dp_rank: int, skipped: np.ndarray | None = None
) -> list[PlannedUpdate]:
    """An episode stays on one rank. A sample over the token budget gets a micro-batch of its own.

    Episodes that are true in `skipped` are left out.
    """
    kept = np.arange(len(index)) if skipped is None else np.flatnonzero(~skipped[index.episode])
    packer = _Packer(index, kept, limits)
    groups = int(index.group[-1]) + 1
    firsts = np.searchsorted(index.group, np.arange(0, groups, limits.prompts_per_update or groups))
    updates = []
    for ends in pairwise([*firsts.tolist(), len(index)]):
        start, stop = np.searchsorted(kept, ends)
        cuts = start + _balanced_cuts(
            packer.cost[start : stop + 1], index.episode[kept[start:stop]], limits.dp
        )
        shares = list(pairwise(cuts.tolist()))
        count = max(1, *(len(packer.fill(*share)) for share in shares))
        count += -count % limits.multiple
        own = [kept[part].tolist() for part in packer.spread(*shares[dp_rank], count)]
        updates.append(PlannedUpdate(range(*ends), (*own, *[[]] * (count - len(own)))))
    return updates


def _balanced_cuts(running_cost: Floats, episode: Integers, parts: int) -> Integers:
    """[parts + 1] The episode boundaries nearest to equal shares of the cost."""
    boundaries = np.append(np.flatnonzero(np.diff(episode, prepend=-1)), len(episode))
    reached = running_cost[boundaries] - running_cost[0]
    midpoints = (reached[:-1] + reached[1:]) / 2
    starts = boundaries[np.searchsorted(midpoints, reached[-1] * np.arange(parts) / parts)]
    return np.append(starts, len(episode))


class _Packer:
    """Cuts runs of the kept samples into micro-batches. The first of each pays for its prefix again."""

    def __init__(self, index: SampleIndex, kept: Integers, limits: Limits) -> None:
        def cost_of(tokens: Integers) -> Floats:
            return tokens * (1 + tokens / (2 * limits.attention_parity))

        length, group = index.length[kept], index.group[kept]
        # What two samples share is at least the least that any neighbours between them do.
        shared = np.minimum.reduceat(index.shared[: kept[-1] + 1], np.append(0, kept[:-1] + 1))
        shared = shared * limits.share_prefixes
        self._budget = limits.micro_batch_tokens
        self._prefix, self._prefix_cost = shared, cost_of(shared)
        self._tokens = np.append(0, np.cumsum(length - shared))  # running totals
        self.cost = np.append(0, np.cumsum(cost_of(length) - cost_of(shared)))
        fits = np.bincount(group, length - shared)[group] <= self._budget
        may_cut = (np.diff(group, prepend=-1) != 0) | ~(fits & limits.share_prefixes)
        self._cuts = np.append(np.flatnonzero(may_cut), len(kept))

    def fill(self, start: int, stop: int, most_cost: float = np.inf) -> list[slice]:
        """As few micro-batches as greed finds. A group that fits into one is not split."""
        parts, cuts = [], self._cuts
        while start < stop:
            by_tokens = self._tokens.searchsorted(
                self._tokens[start] - self._prefix[start] + self._budget, "right"
            )
            by_cost = self.cost.searchsorted(self.cost[start] - self._prefix_cost[start] + most_cost, "right")
            end = int(min(by_tokens, by_cost)) - 1
            if end < stop:
                end = int(cuts[max(cuts.searchsorted(end, "right") - 1, cuts.searchsorted(start, "right"))])
            parts.append(slice(start, min(end, stop)))
            start = end
        return parts

    def spread(self, start: int, stop: int, count: int) -> list[slice]:
        """At most `count` micro-batches, with the dearest as cheap as bisection finds."""
        best = self.fill(start, stop)
        enough = max(
            (self.cost[p.stop] - self.cost[p.start] + self._prefix_cost[p.start] for p in best), default=0
        )
        too_little = (self.cost[stop] - self.cost[start]) / count
        while enough - too_little > enough / 32:
            middle = (too_little + enough) / 2
            if len(parts := self.fill(start, stop, middle)) <= count:
                best, enough = parts, middle
            else:
                too_little = middle
        return best
