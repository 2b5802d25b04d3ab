"""Assigns samples to optimizer steps, DP ranks and micro-batches, from their lengths alone.

Samples stay in order throughout, so neighbours, which share a prompt, tend to stay together. Every rank
derives the same plan without communicating.
"""

from bisect import bisect_right
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from megarl.samples import Floats, Integers, SampleIndex

# The cost of a query-key pair in prefix trees, relative to plain causal attention. It is an assumption,
# which `make gpu-check` measures. On CPU, masked attention takes between once and twice the work.
TREE_PAIR_COST = 1.5


@dataclass(frozen=True)
class PackSize:
    """The size of some packed samples, for comparing prefix trees with a flat pack."""

    tokens: float
    pairs: float  # visible query-key pairs

    @classmethod
    def of(cls, lengths: Integers, shared: Integers | int = 0) -> "PackSize":
        """The size for sequences of these `lengths`, whose first `shared` tokens are already computed."""
        return cls(np.sum(lengths - shared), np.sum(lengths * (lengths + 1) - shared * (shared + 1)) / 2)


@dataclass(frozen=True)
class PlanLimits:
    """The settings that a plan must keep to, and its cost model."""

    dp: int
    micro_batch_tokens: int
    prompts_per_update: int | None = None
    share_prefixes: bool = True
    multiple: int = 1  # the number of micro-batches must be a multiple of this
    attention_parity: float = 4096  # the context length at which attention doubles a token's cost
    image_token_cost: float = 0.0  # the vision tower's work for one image token, relative to a token's cost
    whole_groups: bool = False  # a group stays on one rank, and in one micro-batch if it fits

    def sharing_pays(self, trees: PackSize, flat: PackSize) -> bool:
        """Whether trees beat a flat pack. With long replies they save few pairs, and each costs more."""
        tree_cost = trees.tokens + TREE_PAIR_COST * trees.pairs / self.attention_parity
        return tree_cost < flat.tokens + flat.pairs / self.attention_parity

    def suited_to(self, index: SampleIndex) -> "PlanLimits":
        """Turns prefix sharing off if it slows the whole step, so that micro-batches are cut to fit flat."""
        known = index.shared.any()  # the metadata omits short prefixes; for those, each micro-batch decides
        pays = self.sharing_pays(PackSize.of(index.length, index.shared), PackSize.of(index.length))
        return replace(self, share_prefixes=False) if known and not pays else self


@dataclass(frozen=True)
class PlannedUpdate:
    """The samples of one optimizer step, as positions in the `SampleIndex`."""

    samples: range  # on all ranks, skipped ones included
    micro_batches: tuple[list[int], ...]  # of this rank; an empty one is padding


def plan_updates(
    index: SampleIndex, limits: PlanLimits, dp_rank: int, skipped: np.ndarray | None = None
) -> list[PlannedUpdate]:
    """Plans the optimizer steps of `dp_rank`, leaving out the episodes that are true in `skipped`.

    An episode stays on one rank. A sample over the token budget gets a micro-batch of its own.
    """
    active = np.arange(len(index)) if skipped is None else np.flatnonzero(~skipped[index.episode])
    packer = _Packer(index, active, limits)
    groups = int(index.group[-1]) + 1
    firsts = np.searchsorted(index.group, np.arange(0, groups, limits.prompts_per_update or groups))
    updates = []
    for ends in pairwise([*firsts.tolist(), len(index)]):
        start, stop = np.searchsorted(active, ends)
        shares = packer.split_over_ranks(start, stop, limits.dp)
        count = max(1, *(len(packer.fill(*share)) for share in shares))
        count += -count % limits.multiple
        members = [active[part].tolist() for part in packer.spread(*shares[dp_rank], count)]
        padding: list[list[int]] = [[]] * (count - len(members))
        updates.append(PlannedUpdate(range(*ends), (*members, *padding)))
    return updates


class _Packer:
    """Cuts ranges of the `active` samples into micro-batches. A cut pays for the shared prefix again."""

    def __init__(self, index: SampleIndex, active: Integers, limits: PlanLimits) -> None:
        def cost_of(tokens: Integers) -> Floats:
            return tokens * (1 + tokens / (2 * limits.attention_parity))

        length, group = index.length[active], index.group[active]
        # Across skipped samples, the shared prefix is at least the shortest between any two neighbours.
        shared = np.minimum.reduceat(index.shared[: active[-1] + 1], np.append(0, active[:-1] + 1))
        shared = shared * limits.share_prefixes
        self._budget = limits.micro_batch_tokens
        self._prefix, self._prefix_cost = shared, cost_of(shared)
        self._tokens = np.append(0, np.cumsum(length - shared))  # running totals
        self._cost = np.append(0, np.cumsum(cost_of(length) - cost_of(shared)))
        # The tower runs outside the micro-batches, so its cost counts only in the split over ranks.
        images = np.cumsum(index.image_tokens)[active] * limits.image_token_cost
        self._cost_with_images = self._cost + np.append(0, images)
        opens_group = np.diff(group, prepend=-1) != 0
        fits = np.bincount(group, length - shared * ~opens_group)[group] <= self._budget
        may_cut = opens_group | ~(fits & (limits.share_prefixes or limits.whole_groups))
        units = group if limits.whole_groups else index.episode[active]  # which no two ranks share
        self._units = np.append(np.flatnonzero(np.diff(units, prepend=-1)), len(active))
        self._cuts = np.append(np.flatnonzero(may_cut), len(active))

    def split_over_ranks(self, start: int, stop: int, ranks: int) -> list[tuple[int, int]]:
        """Whole episodes or groups for each rank. Bisection minimises the largest cost of a rank."""
        edges = self._units[slice(*self._units.searchsorted([start, stop + 1]))]
        reached = self._cost_with_images[edges].tolist()
        opened = (self._cost_with_images[edges[:-1]] - self._prefix_cost[edges[:-1]]).tolist()

        def cuts(max_cost: float) -> list[int]:
            bounds = [0]
            for _ in range(ranks):
                at = bounds[-1]
                end = bisect_right(reached, opened[at] + max_cost) - 1 if at < len(opened) else at
                bounds.append(max(at, end))
            return bounds

        low, high = (reached[-1] - reached[0]) / ranks, reached[-1] - min(opened, default=0) + 1
        while high - low > max(1, high / 1024):
            middle = (low + high) / 2
            if cuts(middle)[-1] == len(opened):
                high = middle
            else:
                low = middle
        return list(pairwise(edges[cuts(high)].tolist()))

    def fill(self, start: int, stop: int, max_cost: float = np.inf) -> list[slice]:
        """Greedily packs into as few micro-batches as it can. A group that fits into one is not split."""
        parts, cuts = [], self._cuts
        while start < stop:
            token_limit = self._tokens[start] - self._prefix[start] + self._budget
            cost_limit = self._cost[start] - self._prefix_cost[start] + max_cost
            by_tokens = self._tokens.searchsorted(token_limit, "right")
            end = int(min(by_tokens, self._cost.searchsorted(cost_limit, "right"))) - 1
            if end < stop:
                end = int(cuts[max(cuts.searchsorted(end, "right") - 1, cuts.searchsorted(start, "right"))])
            parts.append(slice(start, min(end, stop)))
            start = end
        return parts

    def spread(self, start: int, stop: int, count: int) -> list[slice]:
        """Packs into at most `count` micro-batches. Bisection minimises the largest cost of one."""
        best = self.fill(start, stop)
        costs = [self._cost[p.stop] - self._cost[p.start] + self._prefix_cost[p.start] for p in best]
        low, high = (self._cost[stop] - self._cost[start]) / count, max(costs, default=0)
        while high - low > high / 32:
            middle = (low + high) / 2
            if len(parts := self.fill(start, stop, middle)) <= count:
                best, high = parts, middle
            else:
                low = middle
        return best
