"""Assigns samples to optimizer steps, DP ranks and micro-batches, from lengths alone.

Samples stay in order throughout, so neighbours, which share a prompt, tend to stay together.
Every rank derives the same plan without communicating.
"""

from bisect import bisect_right
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from megarl.samples import Floats, Integers, SampleIndex

# What a pair of tokens costs in a forest, over its cost in plain causal attention. This is an assumption:
# `make gpu-check` measures it. On CPU, masked attention takes between once and twice the work.
TREE_PAIR_COST = 1.5


@dataclass(frozen=True)
class Work:
    tokens: float
    pairs: float  # of a token and one that it sees

    @classmethod
    def of(cls, lengths: Integers, shared: Integers | int = 0) -> "Work":
        """Of sequences whose first `shared` tokens are computed elsewhere."""
        return cls(np.sum(lengths - shared), np.sum(lengths * (lengths + 1) - shared * (shared + 1)) / 2)


@dataclass(frozen=True)
class PlanLimits:
    dp: int
    micro_batch_tokens: int
    prompts_per_update: int | None = None
    share_prefixes: bool = True
    multiple: int = 1  # the number of micro-batches must be a multiple of this
    attention_parity: float = 4096  # the context length at which attention doubles a token's cost

    def sharing_pays(self, trees: Work, flat: Work) -> bool:
        """With long replies a forest saves some tokens, but hardly any pairs, and pays more for each."""
        tree_cost = trees.tokens + TREE_PAIR_COST * trees.pairs / self.attention_parity
        return tree_cost < flat.tokens + flat.pairs / self.attention_parity

    def suited_to(self, index: SampleIndex) -> "PlanLimits":
        """Without sharing if the whole step loses by it, so that its micro-batches are cut to fit flat."""
        known = index.shared.any()  # the metadata misses short prefixes, which each pack then judges itself
        loses = known and not self.sharing_pays(Work.of(index.length, index.shared), Work.of(index.length))
        return replace(self, share_prefixes=False) if loses else self


@dataclass(frozen=True)
class PlannedUpdate:
    samples: range  # of the whole optimizer step, on all ranks, with those that are skipped
    micro_batches: tuple[list[int], ...]  # of this rank; an empty one is padding


def plan_updates(
    index: SampleIndex, limits: PlanLimits, dp_rank: int, skipped: np.ndarray | None = None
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
        shares = packer.deal(start, stop, limits.dp)
        count = max(1, *(len(packer.fill(*share)) for share in shares))
        count += -count % limits.multiple
        own = [kept[part].tolist() for part in packer.spread(*shares[dp_rank], count)]
        updates.append(PlannedUpdate(range(*ends), (*own, *[[]] * (count - len(own)))))
    return updates


class _Packer:
    """Cuts runs of the kept samples into micro-batches. The first of each pays for its prefix again."""

    def __init__(self, index: SampleIndex, kept: Integers, limits: PlanLimits) -> None:
        def cost_of(tokens: Integers) -> Floats:
            return tokens * (1 + tokens / (2 * limits.attention_parity))

        length, group = index.length[kept], index.group[kept]
        # What two samples share is at least the least that any neighbours between them do.
        shared = np.minimum.reduceat(index.shared[: kept[-1] + 1], np.append(0, kept[:-1] + 1))
        shared = shared * limits.share_prefixes
        self._budget = limits.micro_batch_tokens
        self._prefix, self._prefix_cost = shared, cost_of(shared)
        self._tokens = np.append(0, np.cumsum(length - shared))  # running totals
        self._cost = np.append(0, np.cumsum(cost_of(length) - cost_of(shared)))
        opens_group = np.diff(group, prepend=-1) != 0
        fits = np.bincount(group, length - shared * ~opens_group)[group] <= self._budget
        may_cut = opens_group | ~(fits & limits.share_prefixes)
        self._episodes = np.append(np.flatnonzero(np.diff(index.episode[kept], prepend=-1)), len(kept))
        self._cuts = np.append(np.flatnonzero(may_cut), len(kept))

    def deal(self, start: int, stop: int, ranks: int) -> list[tuple[int, int]]:
        """A run of whole episodes for each rank, with the dearest as cheap as bisection finds."""
        edges = self._episodes[slice(*self._episodes.searchsorted([start, stop + 1]))]
        reached = self._cost[edges].tolist()
        opened = (self._cost[edges[:-1]] - self._prefix_cost[edges[:-1]]).tolist()

        def cuts(most_cost: float) -> list[int]:
            found = [0]
            for _ in range(ranks):
                at = found[-1]
                found.append(
                    max(at, bisect_right(reached, opened[at] + most_cost) - 1) if at < len(opened) else at
                )
            return found

        too_little, enough = (reached[-1] - reached[0]) / ranks, reached[-1] - min(opened, default=0) + 1
        while enough - too_little > max(1, enough / 1024):
            middle = (too_little + enough) / 2
            if cuts(middle)[-1] == len(opened):
                enough = middle
            else:
                too_little = middle
        return list(pairwise(edges[cuts(enough)].tolist()))

    def fill(self, start: int, stop: int, most_cost: float = np.inf) -> list[slice]:
        """As few micro-batches as greed finds. A group that fits into one is not split."""
        parts, cuts = [], self._cuts
        while start < stop:
            by_tokens = self._tokens.searchsorted(
                self._tokens[start] - self._prefix[start] + self._budget, "right"
            )
            by_cost = self._cost.searchsorted(
                self._cost[start] - self._prefix_cost[start] + most_cost, "right"
            )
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
            (self._cost[p.stop] - self._cost[p.start] + self._prefix_cost[p.start] for p in best), default=0
        )
        too_little = (self._cost[stop] - self._cost[start]) / count
        while enough - too_little > enough / 32:
            middle = (too_little + enough) / 2
            if len(parts := self.fill(start, stop, middle)) <= count:
                best, enough = parts, middle
            else:
                too_little = middle
        return best
