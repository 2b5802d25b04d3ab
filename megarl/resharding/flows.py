"""All the bytes that a resharding moves, as one table that any rank can compute without communication.

A transfer runs in rounds. In each round, every replica of the target fills one bucket. An "owner" is the
index of a `ShardOwners` in a placement.

- A target's shards are ordered so that neighbours come from different pipeline stages, and each replica
  begins at a different bucket. So every round uses all senders at once.
- A shard that several ranks of a replica need crosses the network once for each node. One rank receives it,
  and relays it to the others later in the round.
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
# Bytes a second for one GPU, in each direction: a 400 Gb/s network port, and NVLink.
BETWEEN_NODES, WITHIN_NODE = 45e9, 300e9


class WantedSpan(NamedTuple):
    """A span of a target's shard, or a slice of one."""

    shard: Shard
    span: Span
    stride: int  # bytes for each index along the axis


class HeldSpan(NamedTuple):
    """The tensors of a span for which the same source ranks hold the same range."""

    start: int
    stop: int
    holders: int  # the index of the set of owners that hold it
    members: list[int]  # indices into the span's tensors


@dataclass(frozen=True)
class ReplicaFlows:
    """The sender, receiver and round of each row of `Flows`, for one replica of the target."""

    sender: IndexArray
    receiver: IndexArray
    round: IndexArray
    is_relayed: NDArray[np.bool_]


class SourceIndex:
    """An index of which source ranks hold what. Two pieces of one tensor are either equal or disjoint."""

    def __init__(self, source: Placement) -> None:
        self._source_owners = source.owners
        self._ranges: dict[str, dict[tuple[int, int], list[int]]] = defaultdict(dict)  # each range's owners
        for number, owner in enumerate(source.owners):
            for shard in owner.shards:
                for tensor, start, stop, _, _ in shard.pieces:
                    self._ranges[tensor].setdefault((start, stop), []).append(number)
        self._holders: dict[tuple[int, ...], int] = {}
        self._spans_by_tensors: dict[tuple[str, ...], range] = {}
        self.held_spans: list[HeldSpan] = []

    def held_spans_of(self, tensors: tuple[str, ...]) -> range:
        """The indices in `held_spans` of the spans that cover these tensors."""
        if (indices := self._spans_by_tensors.get(tensors)) is None:
            members = defaultdict(list)
            for number, tensor in enumerate(tensors):
                assert tensor in self._ranges, f"no rank holds {tensor}"
                for bounds, owners in self._ranges[tensor].items():
                    holders = self._holders.setdefault(tuple(owners), len(self._holders))
                    members[*bounds, holders].append(number)
            first = len(self.held_spans)
            indices = self._spans_by_tensors[tensors] = range(first, first + len(members))
            self.held_spans += (HeldSpan(*key, numbers) for key, numbers in members.items())
        return indices

    def first_holder(self, piece: Piece) -> int:
        """The lowest rank that holds any part of the piece's tensor. It identifies the pipeline stage."""
        ranges = self._ranges[piece.tensor].values()
        return min(self._source_owners[number].ranks[0] for owners in ranges for number in owners)

    def senders(self, nodes: IndexArray) -> IndexArray:
        """The sender for [sets of holders, receivers]: the receiver itself, one on its node, or any."""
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
    """The table of transfers. A row is the overlap of a `WantedSpan` and a `HeldSpan`, in every replica.

    Buckets hold whole shards, up to `capacity` bytes unless one shard alone is larger. No rank may be in two
    of the target's `ShardOwners`.
    """

    def __init__(
        self, source: Placement, target: Placement, nodes: Sequence[int], capacity: int, dtype: torch.dtype
    ) -> None:
        self.nodes, self.capacity, self.dtype = np.asarray(nodes), capacity, dtype
        self.sources = sources = SourceIndex(source)
        self.ranks = np.array([owner.ranks for owner in target.owners])  # [owners, replicas]
        self.buckets = self._fill_buckets(target.owners)  # the shards in each bucket of each owner
        self.rounds = max(map(len, self.buckets))
        self.wanted_spans: list[WantedSpan] = []
        columns = []
        for owner, bucket, relay, shard, span in self._target_spans():
            spans = sources.held_spans_of(span.tensors)
            stride = shard.stride * (shard.dtype or dtype).itemsize
            self.wanted_spans.append(WantedSpan(shard, span, stride))
            columns.append((owner, bucket, relay, span.start, span.stop, stride, spans.start, len(spans)))
        *wanted_columns, first_held, count = np.array(columns, np.int64).reshape(-1, 8).T
        wanted = np.repeat(np.arange(len(count)), count)
        held = np.arange(len(wanted)) + np.repeat(first_held - (count.cumsum() - count), count)
        owners, buckets, relays, start, stop, strides = (column[wanted] for column in wanted_columns)
        held_columns = np.array([(*s[:3], len(s.members)) for s in sources.held_spans], np.int64)
        held_start, held_stop, holders, members = held_columns.reshape(-1, 4)[held].T
        nbytes = (np.minimum(stop, held_stop) - np.maximum(start, held_start)) * strides * members
        rows = nbytes > 0
        self.wanted, self.held, self.nbytes = wanted[rows], held[rows], nbytes[rows]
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
        """Groups each owner's shards into buckets. Owners of the same parameters get the same grouping."""
        indices_by_names: dict[tuple[str, ...], list[list[int]]] = {}
        buckets = []
        for owner in owners:
            if (names := tuple(shard.name for shard in owner.shards)) not in indices_by_names:
                indices_by_names[names] = self._bucket_indices(owner.shards)
            buckets.append([tuple(owner.shards[n] for n in numbers) for numbers in indices_by_names[names]])
        return buckets

    def _bucket_indices(self, shards: Sequence[Shard]) -> list[list[int]]:
        """Each bucket's indices into `shards`. The stage that has sent the fewest bytes goes next."""
        starts = [number for number, shard in enumerate(shards) if not (number and shard.follows)]
        stage_bytes: Counter[int] = Counter()
        queue = []
        for start, stop in pairwise([*starts, len(shards)]):
            stage = self.sources.first_holder(shards[start].pieces[0]) if shards[start].pieces else 0
            size = sum(shard.nbytes(self.dtype) for shard in shards[start:stop])
            queue.append((stage_bytes[stage], start, stop, size))
            stage_bytes[stage] += size
        buckets: list[list[int]] = [[]]
        used = 0
        for _, start, stop, size in sorted(queue):
            if used and used + size > self.capacity:
                buckets.append([])
                used = 0
            buckets[-1] += range(start, stop)
            used += size
        return buckets

    def _target_spans(self) -> Iterator[tuple[int, int, int, Shard, Span]]:
        """Yields (owner, bucket, the owner that may relay it, shard, span) for each span of the target."""
        owners_by_node = defaultdict(list)
        for owner, rank in enumerate(self.ranks[:, 0]):
            owners_by_node[self.nodes[rank]].append(owner)
        for node_owners in owners_by_node.values():
            for bucket in range(self.rounds):
                owners_by_shard: dict[Shard, list[int]] = defaultdict(list)
                for owner in node_owners:
                    for shard in self.bucket_in(bucket, owner, replica=0):
                        owners_by_shard[shard].append(owner)
                relayed: Counter[int] = Counter()  # bytes, by owner
                for shard, owners in owners_by_shard.items():
                    for span, first in self._relay_spans(shard, owners, relayed):
                        for owner in owners:
                            yield owner, bucket, _NO_RELAY if owner == first else first, shard, span

    def _relay_spans(self, shard: Shard, owners: list[int], load: Counter[int]) -> Iterator[tuple[Span, int]]:
        """Slices a shard that all `owners` need. Yields each slice with the owner that gets it first."""
        if len(owners) == 1:
            yield from ((span, owners[0]) for span in shard.spans)
            return
        stride = shard.stride * (shard.dtype or self.dtype).itemsize
        for span in shard.spans:
            length = span.stop - span.start
            slices = min(len(owners), length, -(-length * stride * len(owners) // self.capacity))
            for low, high in pairwise(length * number // slices for number in range(slices + 1)):
                first = min(owners, key=load.__getitem__)
                load[first] += (high - low) * stride
                part = span._replace(start=span.start + low, stop=span.start + high, offset=span.offset + low)
                yield part, first


@dataclass(frozen=True)
class Traffic:
    """The bytes that each rank moves, as [rounds, direct or relayed, ranks, within or between nodes]."""

    sent: NDArray[np.float64]
    received: NDArray[np.float64]

    @classmethod
    def of(cls, flows: Flows) -> "Traffic":
        shape = (flows.rounds, 2, len(flows.nodes), 2)
        sent, received = np.zeros(shape), np.zeros(shape)
        for replica in flows.by_replica():
            moved = (flows.nbytes * (replica.sender != replica.receiver)).astype(float)
            is_remote = flows.nodes[replica.sender] != flows.nodes[replica.receiver]
            for total, rank in ((sent, replica.sender), (received, replica.receiver)):
                indices = np.ravel_multi_index((replica.round, replica.is_relayed, rank, is_remote), shape)
                np.add.at(total.reshape(-1), indices, moved)
        return cls(sent, received)

    def busiest(self, byte_cost: tuple[float, float] = (1, 1)) -> NDArray[np.float64]:
        """The highest cost that any rank sends or receives, as [rounds, direct or relayed]."""
        return np.maximum(self.sent @ byte_cost, self.received @ byte_cost).max(2)

    @property
    def wire_seconds(self) -> float:
        """The simulated time, if each phase waits for its busiest link. Latency and copies are ignored."""
        return float(self.busiest((1 / WITHIN_NODE, 1 / BETWEEN_NODES)).sum())
