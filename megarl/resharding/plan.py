"""One rank's part in a resharding, worked out from shapes and layouts without communication."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import zip_longest
from typing import NamedTuple

from megarl.models.placement import Piece, Placement, Shard


class Region(NamedTuple):
    """`length` indices from `start` along `axis` of a shard, or of one of the experts it stacks."""

    shard: str
    expert: int | None
    axis: int
    start: int
    length: int
    stride: int  # elements for each index

    @property
    def size(self) -> int:
        return self.length * self.stride


@dataclass(frozen=True)
class Message:
    peer: int
    regions: tuple[Region, ...]

    @property
    def size(self) -> int:
        return sum(region.size for region in self.regions)


@dataclass(frozen=True)
class Exchange:
    """Posted together. All ranks work through theirs in one global order, so none can deadlock."""

    send: Message | None
    receive: Message | None


@dataclass(frozen=True)
class Bucket:
    shards: tuple[Shard, ...]  # what this rank ends up with; none if it only sends
    copies: tuple[tuple[Region, Region], ...]  # from its own parameters
    exchanges: tuple[Exchange, ...]


def plan_transfer(
    source: Placement, target: Placement, rank: int, nodes: Sequence[int], capacity: int
) -> list[Bucket]:
    """Buckets hold whole parameters, up to `capacity` elements unless one alone is larger.

    A message has at most half as many, so a send and a receive together fit in one more bucket.
    All of the target's holdings must list shards of the same shapes, and no rank may be in two.
    """
    supply = _Supply(source, rank, nodes)
    own = next((holding for holding in target.holdings if rank in holding.ranks), None)
    buckets = []
    for members in _fill(target.holdings[0].shards, capacity):
        copies: list[tuple[Region, Region]] = []
        sends: dict[int, list[Region]] = defaultdict(list)
        receives: dict[int, list[Region]] = defaultdict(list)
        for holding in target.holdings:
            for shard in holding.shards[members]:
                pieces = (
                    shard.pieces if holding is own else [p for p in shard.pieces if p.tensor in supply.held]
                )
                for copy, wanted in supply.match(shard, pieces):
                    if holding is own:
                        holder, sender = supply.choose(copy.holders, rank)
                        if sender == rank:
                            copies.append((copy.region(holder, wanted), wanted))
                        else:
                            receives[sender].append(wanted)
                    for holder, receiver in supply.served(copy.holders, holding.ranks):
                        sends[receiver].append(copy.region(holder, wanted))
        exchanges = _pair(sends, receives, rank, len(nodes), max(1, capacity // 2))
        buckets.append(Bucket(own.shards[members] if own else (), tuple(copies), tuple(exchanges)))
    return buckets


class _Copies(NamedTuple):
    """The source's copies of some range of a checkpoint tensor."""

    holders: tuple[int, ...]  # numbers of holdings
    places: dict[int, tuple[str, Piece]]
    start: int  # in the checkpoint tensor

    def region(self, holder: int, like: Region) -> Region:
        name, piece = self.places[holder]
        offset = piece.offset + self.start - piece.start
        return Region(name, piece.expert, like.axis, offset, like.length, like.stride)


class _Supply:
    """Who can send what. Two source pieces of one tensor are either equal or disjoint."""

    def __init__(self, source: Placement, rank: int, nodes: Sequence[int]) -> None:
        self._ranks = [holding.ranks for holding in source.holdings]
        self._rank, self._nodes = rank, nodes
        self._ranges: dict[str, dict[tuple[int, int], dict[int, tuple[str, Piece]]]] = defaultdict(dict)
        for number, holding in enumerate(source.holdings):
            for shard in holding.shards:
                for piece in shard.pieces:
                    places = self._ranges[piece.tensor].setdefault((piece.start, piece.stop), {})
                    places[number] = shard.name, piece
        self.held = {piece.tensor for shard in source.shards(rank) for piece in shard.pieces}
        self.choose = cache(self._choose)
        self.served = cache(self._served)

    def match(self, shard: Shard, pieces: Sequence[Piece]) -> Iterator[tuple[_Copies, Region]]:
        """Cuts target pieces where the source's are cut."""
        stride = shard.stride
        for piece in pieces:
            for (start, stop), places in self._ranges[piece.tensor].items():
                first, last = max(start, piece.start), min(stop, piece.stop)
                if first < last:
                    offset = piece.offset + first - piece.start
                    wanted = Region(shard.name, piece.expert, shard.axis, offset, last - first, stride)
                    yield _Copies(tuple(places), places, first), wanted

    def _choose(self, holders: tuple[int, ...], receiver: int) -> tuple[int, int]:
        """The holding and rank that supply `receiver`: itself, else one on its node, else any."""
        every = [(holder, rank) for holder in holders for rank in self._ranks[holder]]
        near = [option for option in every if self._nodes[option[1]] == self._nodes[receiver]]
        options = [option for option in near if option[1] == receiver] or near or every
        return options[receiver % len(options)]

    def _served(self, holders: tuple[int, ...], receivers: tuple[int, ...]) -> list[tuple[int, int]]:
        """The others among `receivers` that this rank supplies, each with the holding it uses."""
        if not any(self._rank in self._ranks[holder] for holder in holders):
            return []
        chosen = ((self.choose(holders, other), other) for other in receivers if other != self._rank)
        return [(holder, other) for (holder, sender), other in chosen if sender == self._rank]


def _fill(shards: Sequence[Shard], capacity: int) -> Iterator[slice]:
    start = used = 0
    for number, shard in enumerate(shards):
        if used and used + shard.size > capacity and not shard.follows:
            yield slice(start, number)
            start, used = number, 0
        used += shard.size
    yield slice(start, len(shards))


def _pair(
    sends: dict[int, list[Region]], receives: dict[int, list[Region]], rank: int, world: int, limit: int
) -> Iterator[Exchange]:
    """In round `shift`, every rank sends to the one that far ahead and hears from the one that far behind."""
    shifts = {(peer - rank) % world for peer in sends} | {(rank - peer) % world for peer in receives}
    for shift in sorted(shifts):
        ahead, behind = (rank + shift) % world, (rank - shift) % world
        outgoing = _messages(ahead, sends.get(ahead, []), limit)
        incoming = _messages(behind, receives.get(behind, []), limit)
        yield from (Exchange(*pair) for pair in zip_longest(outgoing, incoming))


def _messages(peer: int, regions: list[Region], limit: int) -> Iterator[Message]:
    """Both ends list regions of the same sizes in the same order, so they cut alike."""
    parts: list[Region] = []
    used = 0
    for region in regions:
        for part in [region] if region.size <= limit else _cut(region, max(1, limit // region.stride)):
            if parts and used + part.size > limit:
                yield Message(peer, tuple(parts))
                parts, used = [], 0
            parts.append(part)
            used += part.size
    if parts:
        yield Message(peer, tuple(parts))


def _cut(region: Region, length: int) -> Iterator[Region]:
    for done in range(0, region.length, length):
        yield region._replace(start=region.start + done, length=min(length, region.length - done))
