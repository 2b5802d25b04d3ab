"""All the bytes that a resharding moves, as one table that any rank can work out without communication.

A transfer goes in rounds. In each, every replica of the target fills one bucket.

- A target's shards are ordered so that neighbours come from different pipeline stages, and each replica
  begins at another bucket. So a round draws on all senders at once.
- What several ranks of a replica need alike crosses the network once for each node. One of them receives
  it, and relays it to the others later in the round.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from megarl.models.placement import Piece, Placement, Shard, ShardOwners, Span

IndexArray = NDArray[np.int64]
_NO_RELAY = -1


class WantedSpan(NamedTuple):
    """A span of a target's shard, or a slice of one."""

    shard: Shard
    span: Span
    stride: int  # bytes for each index along the axis


class HeldSpan(NamedTuple):
    """Those of a span's tensors of which the same ranks hold the same range."""

    start: int
    stop: int
    holders: int  # the number of that set of holdings
    members: list[int]  # places in the span's tensors


@dataclass(frozen=True)
class ReplicaFlows:
    """A column for each row of `Flows`, as one replica carries it out."""

    sender: IndexArray
    receiver: IndexArray
    round: IndexArray
    is_relayed: NDArray[np.bool_]


class Sources:
    """Who holds what. Two source pieces of one tensor are either equal or disjoint."""

    def __init__(self, source: Placement) -> None:
        self._source_owners = source.owners
        self._ranges: dict[str, dict[tuple[int, int], list[int]]] = defaultdict(dict)  # to holdings
        for number, owner in enumerate(source.owners):
            for shard in owner.shards:
                for tensor, start, stop, _, _ in shard.pieces:
                    self._ranges[tensor].setdefault((start, stop), []).append(number)
        self._holders: dict[tuple[int, ...], int] = {}
        self._found: dict[tuple[str, ...], range] = {}
        self.stocks: list[HeldSpan] = []

    def stocks_of(self, tensors: tuple[str, ...]) -> range:
        """Places in `stocks`."""
        if (found := self._found.get(tensors)) is None:
            members = defaultdict(list)
            for number, tensor in enumerate(tensors):
                assert tensor in self._ranges, f"no rank holds {tensor}"
                for bounds, owners in self._ranges[tensor].items():
                    holders = self._holders.setdefault(tuple(owners), len(self._holders))
                    members[*bounds, holders].append(number)
            found = self._found[tensors] = range(len(self.stocks), len(self.stocks) + len(members))
            self.stocks += (HeldSpan(*key, numbers) for key, numbers in members.items())
        return found

    def first_holder(self, piece: Piece) -> int:
        """The lowest rank that has any of its tensor, which tells pipeline stages apart."""
        ranges = self._ranges[piece.tensor].values()
        return min(self._source_owners[number].ranks[0] for owners in ranges for number in owners)

    def senders(self, nodes: IndexArray) -> IndexArray:
        """[sets of holders, receivers] A rank supplies itself, else one on its node does, else any."""
        receivers, table = np.arange(len(nodes)), np.empty((len(self._holders), len(nodes)), np.int64)
        for row, owners in zip(table, self._holders, strict=True):
            ranks = np.unique([rank for number in owners for rank in self._source_owners[number].ranks])
            ranks = ranks[np.argsort(nodes[ranks], kind="stable")]
            first, last = (np.searchsorted(nodes[ranks], nodes, side) for side in ("left", "right"))
            near = first + receivers % np.maximum(last - first, 1)
            row[:] = ranks[np.where(last > first, near, receivers % len(ranks))]
            row[ranks] = ranks
        return table


class Flows:
    """Each row is the overlap of a demand with a stock. It holds for every replica of the target.

    Buckets hold whole shards, up to `capacity` bytes unless one alone is larger. No rank may be in two of
    the target's holdings.
    """

    def __init__(
        self, source: Placement, target: Placement, nodes: Sequence[int], capacity: int, dtype: torch.dtype
    ) -> None:
        self.nodes, self.capacity, self.dtype = np.asarray(nodes), capacity, dtype
        self.sources = sources = Sources(source)
        self.ranks = np.array([owner.ranks for owner in target.owners])  # [holdings, replicas]
        self.buckets = self._fill_buckets(target.owners)  # the shards in each bucket of each holding
        self.rounds = max(map(len, self.buckets))
        self.demands: list[WantedSpan] = []
        columns = []
        for owner, bucket, relay, shard, span in self._wanted():
            stocks, stride = sources.stocks_of(span.tensors), shard.stride * (shard.dtype or dtype).itemsize
            self.demands.append(WantedSpan(shard, span, stride))
            columns.append((owner, bucket, relay, span.start, span.stop, stride, stocks.start, len(stocks)))
        *of_demands, first_stock, count = np.array(columns, np.int64).reshape(-1, 8).T
        demand = np.repeat(np.arange(len(count)), count)
        stock = np.arange(len(demand)) + np.repeat(first_stock - (count.cumsum() - count), count)
        owners, buckets, relays, start, stop, strides = (column[demand] for column in of_demands)
        of_stocks = np.array([(*each[:3], len(each.members)) for each in sources.stocks], np.int64)
        held_start, held_stop, holders, members = of_stocks.reshape(-1, 4)[stock].T
        nbytes = (np.minimum(stop, held_stop) - np.maximum(start, held_start)) * strides * members
        rows = nbytes > 0
        self.demand, self.stock, self.nbytes = demand[rows], stock[rows], nbytes[rows]
        self._owner, self._bucket, self._relay = owners[rows], buckets[rows], relays[rows]
        self._holders, self._senders = holders[rows], sources.senders(self.nodes)

    def bucket_in(self, round: int, owner: int, replica: int) -> tuple[Shard, ...]:
        buckets, number = self.buckets[owner], (round + replica) % self.rounds
        return buckets[number] if number < len(buckets) else ()

    def by_replica(self) -> Iterator[ReplicaFlows]:
        for replica, ranks in enumerate(self.ranks.T):
            receiver = ranks[self._owner]
            sender = self._senders[self._holders, receiver]
            is_relayed = (self._relay != _NO_RELAY) & (self.nodes[sender] != self.nodes[receiver])
            sender = np.where(is_relayed, ranks[self._relay], sender)
            yield ReplicaFlows(sender, receiver, (self._bucket - replica) % self.rounds, is_relayed)

    def _fill_buckets(self, owners: Sequence[ShardOwners]) -> list[list[tuple[Shard, ...]]]:
        """Holdings that list the same parameters get the same buckets."""
        fillings: dict[tuple[str, ...], list[list[int]]] = {}
        buckets = []
        for owner in owners:
            if (names := tuple(shard.name for shard in owner.shards)) not in fillings:
                fillings[names] = self._filling(owner.shards)
            buckets.append([tuple(owner.shards[n] for n in numbers) for numbers in fillings[names]])
        return buckets

    def _filling(self, shards: Sequence[Shard]) -> list[list[int]]:
        """Places in `shards`. The next shard is always from the stage that has given the fewest bytes."""
        starts = [number for number, shard in enumerate(shards) if not (number and shard.follows)]
        given: Counter[int] = Counter()
        queue = []
        for start, stop in pairwise([*starts, len(shards)]):
            stage = self.sources.first_holder(shards[start].pieces[0]) if shards[start].pieces else 0
            size = sum(shard.nbytes(self.dtype) for shard in shards[start:stop])
            queue.append((given[stage], start, stop, size))
            given[stage] += size
        buckets: list[list[int]] = [[]]
        used = 0
        for _, start, stop, size in sorted(queue):
            if used and used + size > self.capacity:
                buckets.append([])
                used = 0
            buckets[-1] += range(start, stop)
            used += size
        return buckets

    def _wanted(self) -> Iterator[tuple[int, int, int, Shard, Span]]:
        """Each span of each shard, after its holding, its bucket and the holding that may relay it."""
        neighbours = defaultdict(list)
        for owner, rank in enumerate(self.ranks[:, 0]):
            neighbours[self.nodes[rank]].append(owner)
        for owners in neighbours.values():
            for bucket in range(self.rounds):
                wanting: dict[Shard, list[int]] = defaultdict(list)
                for owner in owners:
                    for shard in self.bucket_in(bucket, owner, replica=0):
                        wanting[shard].append(owner)
                relayed: Counter[int] = Counter()  # bytes, by holding
                for shard, alike in wanting.items():
                    for span, first in self._share_out(shard, alike, relayed):
                        for owner in alike:
                            yield owner, bucket, _NO_RELAY if owner == first else first, shard, span

    def _share_out(self, shard: Shard, alike: list[int], relayed: Counter[int]) -> Iterator[tuple[Span, int]]:
        """Slices of a shard that all of `alike` need, each with the holding that receives it first."""
        if len(alike) == 1:
            yield from ((span, alike[0]) for span in shard.spans)
            return
        stride = shard.stride * (shard.dtype or self.dtype).itemsize
        for span in shard.spans:
            length = span.stop - span.start
            slices = min(len(alike), length, -(-length * stride * len(alike) // self.capacity))
            for low, high in pairwise(length * number // slices for number in range(slices + 1)):
                first = min(alike, key=relayed.__getitem__)
                relayed[first] += (high - low) * stride
                yield (
                    span._replace(start=span.start + low, stop=span.start + high, offset=span.offset + low),
                    first,
                )
