"""One rank's part in a resharding: what it copies, sends and receives in each round."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from megarl.models.placement import Placement, Shard
from megarl.resharding.flows import Flows, Traffic

ALIGNMENT = 16  # bytes, of each tensor in a flat buffer


def aligned(nbytes: int) -> int:
    return nbytes + -nbytes % ALIGNMENT


class Region(NamedTuple):
    """`length` indices from `start` along `axis` of a shard, or of one of the experts it stacks."""

    shard: str
    expert: int | None
    axis: int
    start: int
    length: int
    stride: int  # bytes for each index
    dtype: torch.dtype  # the dtype in which it is sent

    @property
    def nbytes(self) -> int:
        return self.length * self.stride


@dataclass(frozen=True)
class Transfer:
    """One message to or from a peer rank."""

    peer: int
    regions: tuple[Region, ...]

    @cached_property
    def nbytes(self) -> int:
        return sum(aligned(region.nbytes) for region in self.regions)


@dataclass(frozen=True)
class Exchange:
    """Sends and receives that are posted together. All ranks follow one global order, so none deadlocks."""

    sends: tuple[Transfer, ...]
    receives: tuple[Transfer, ...]
    is_relayed: bool  # the sends are from the bucket, and not from the rank's own parameters


@dataclass(frozen=True)
class Bucket:
    """One rank's work in one round."""

    shards: tuple[Shard, ...]  # what this rank ends up with; none if it only sends
    copies: tuple[tuple[Region, Region], ...]  # from its own parameters
    exchanges: tuple[Exchange, ...]


_ByPeer = dict[int, list[Region]]


def plan_transfer(
    source: Placement, target: Placement, rank: int, nodes: Sequence[int], capacity: int, dtype: torch.dtype
) -> list[Bucket]:
    """Plans this rank's bucket for each round, of up to `capacity` bytes unless one shard is larger.

    An exchange sends at most about half of `capacity` and receives as much, so both fit in one more bucket.
    """
    flows = Flows(source, target, nodes, capacity, dtype)
    pieces = {(p.tensor, p.start): (shard.name, p) for shard in source.shards(rank) for p in shard.pieces}

    def regions(row: int, is_held: bool) -> Iterator[Region]:
        """A row's regions: in this rank's own parameters if `is_held`, else in the receiver's bucket."""
        shard, span, stride = flows.wanted_spans[flows.wanted[row]]
        held = flows.sources.held_spans[flows.held[row]]
        start = max(span.start, held.start)
        extent = min(span.stop, held.stop) - start, stride, shard.dtype or dtype
        for n in held.members:
            name, piece = pieces[span.tensors[n], held.start] if is_held else (shard.name, span.piece(n))
            yield Region(name, piece.expert, shard.axis, piece.offset + start - piece.start, *extent)

    copies: dict[int, list[tuple[Region, Region]]] = defaultdict(list)
    sends: dict[tuple[int, bool], _ByPeer] = defaultdict(lambda: defaultdict(list))  # by round and phase
    receives: dict[tuple[int, bool], _ByPeer] = defaultdict(lambda: defaultdict(list))
    for replica in flows.by_replica():
        rows = np.flatnonzero((replica.sender == rank) | (replica.receiver == rank))
        arrays = replica.sender, replica.receiver, replica.round, replica.is_relayed
        columns = (array[rows].tolist() for array in arrays)
        for row, sender, receiver, round, is_relayed in zip(rows.tolist(), *columns, strict=True):
            if sender == receiver:
                copies[round] += zip(regions(row, is_held=True), regions(row, is_held=False), strict=True)
            elif sender == rank:
                sends[round, is_relayed][receiver] += regions(row, is_held=not is_relayed)
            else:
                receives[round, is_relayed][sender] += regions(row, is_held=False)

    busiest, position, buckets = Traffic.of(flows).busiest(), np.argwhere(flows.ranks == rank), []
    for round in range(flows.rounds):
        exchanges: list[Exchange] = []
        for is_relayed in (False, True):
            waves = math.ceil(2 * busiest[round, int(is_relayed)] / capacity)
            outgoing, incoming = (_in_waves(side[round, is_relayed], waves) for side in (sends, receives))
            exchanges += (Exchange(*w, is_relayed) for w in zip(outgoing, incoming, strict=True) if any(w))
        shards = flows.bucket_in(round, *position[0]) if len(position) else ()
        buckets.append(Bucket(shards, tuple(copies[round]), tuple(exchanges)))
    return buckets


def _in_waves(by_peer: _ByPeer, waves: int) -> list[tuple[Transfer, ...]]:
    """Splits the regions into `waves` batches, each with an equal part of every peer's bytes.

    Both ends list regions of the same sizes in the same order, so they split them at the same points.
    """
    messages: list[list[Transfer]] = [[] for _ in range(waves)]
    for peer, regions in sorted(by_peer.items()):
        per_wave, done = -(-sum(region.nbytes for region in regions) // waves), 0
        parts = defaultdict(list)
        for region in regions:
            while (room := -(-(per_wave - done % per_wave) // region.stride)) < region.length:
                parts[done // per_wave].append(region._replace(length=room))
                region = region._replace(start=region.start + room, length=region.length - room)
                done += room * region.stride
            parts[done // per_wave].append(region)
            done += region.nbytes
        for wave, part in parts.items():
            messages[wave].append(Transfer(peer, tuple(part)))
    return list(map(tuple, messages))
