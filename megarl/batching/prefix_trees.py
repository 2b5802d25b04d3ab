"""Packs token sequences into prefix trees, so that a prefix that several share is computed once.

Sorting the sequences lists their trie depth first. Each sequence adds one *branch*: its tokens after the
prefix that it shares with the sequence before. A branch attends to that prefix and, causally, to itself.
Without sharing, every branch is a root, which is ordinary sequence packing: a *flat* pack.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from megarl.batching.images import PackedImages, pack_images
from megarl.columns import Column
from megarl.images import PromptImages
from megarl.samples import Integers, common_prefix, token_keys

# For a pack of one token, Transformer Engine misreads the strides, and cuDNN has no causal kernel.
_MIN_LONGEST_BRANCH = 2

ColumnEntries = Mapping[str, Sequence[int]]
"""For an input column's name, which indices on the first axis of a token's value are sent to the device.

A column that is not named is sent whole, and a column with no indices stays on the host.
"""


@dataclass(frozen=True)
class Partition:
    """How the ranks that share a micro-batch divide its tokens."""

    cp: int = 1
    cp_rank: int = 0
    multiple: int = 1  # this rank's token count must be a multiple of it


@dataclass(frozen=True)
class BranchBatch:
    """Branches of similar size, padded to one shape so that one attention call serves them all."""

    queries: Tensor  # [branches, longest branch] indices among this rank's tokens
    keys: Tensor  # [branches, longest path] indices among all CP ranks' tokens, in order of position
    square: bool  # queries and keys are the same tokens, so plain causal attention applies


@dataclass(frozen=True)
class Chunks:
    """Varlen attention's offsets under CP. A rank has two chunks of a branch, each the end of its keys."""

    query_offsets: Tensor  # [2 * branches + 1] int32, among this rank's tokens
    key_offsets: Tensor  # [2 * branches + 1] int32, in `keys`
    keys: Tensor  # indices among all CP ranks' tokens


@dataclass(frozen=True)
class PrefixTrees:
    """This rank's tokens of a micro-batch, packed as prefix trees, with the indices that layers need."""

    input_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens] depth in the tree
    batches: tuple[BranchBatch, ...]
    order: Tensor  # [tokens] each token's index among the batches' flattened queries
    boundaries: Tensor  # [branches + 1] int32 offsets of the branches, counting all CP ranks' tokens
    longest: int  # tokens in the longest branch
    size: int  # tokens on all CP ranks, without padding
    pairs: int  # visible query-key pairs
    # [tokens on all CP ranks] Token `j` is visible to `i` when `j <= i < subtree_end[j]`. None if flat.
    subtree_end: Tensor | None
    chunks: Chunks | None  # under CP
    columns: Mapping[str, Tensor]  # [tokens, ...] the samples' input columns, by name; zero in padding
    uses: Tensor  # [tokens] the number of sequences that share each token; 0 in padding
    # On the host, and over all CP ranks' tokens in the pack's order:
    parents: Integers  # the index of the token before each, or -1 for a root
    gathered: Integers  # each token's index once the CP ranks' tokens are concatenated
    images: PackedImages | None = None

    @property
    def branched(self) -> bool:
        return self.subtree_end is not None


@dataclass(frozen=True)
class _Branch:
    start: int  # in the whole pack
    depth: int  # tokens on the path before it
    input_ids: Integers  # padded
    path: Integers  # pack indices of the tokens before it and in it


def build_prefix_trees(
    sequences: Sequence[Integers],
    share: bool,
    partition: Partition,
    device: torch.device,
    inputs: Mapping[Column, Sequence[NDArray[Any]]] | None = None,
    entries: ColumnEntries | None = None,
    images: PromptImages | None = None,
) -> tuple[PrefixTrees, list[Integers]]:
    """Returns the trees, and each sequence's indices into this rank's tokens (-1 for another CP rank's).

    `inputs` has an array for each sequence. Tokens are shared only while their ids and inputs all agree. That
    includes what `entries` leaves out, so ranks that keep different entries still build the same trees.
    With `images`, the sequences' image ids become placeholders in the trees.
    """
    inputs, entries = inputs or {}, entries or {}
    # Each branch is split over the CP ranks in 2 * cp chunks, early and late ones paired, as
    # Transformer Engine expects. Padding follows a branch's last token, where no real token attends to it.
    chunks = 2 * partition.cp if partition.cp > 1 else 1
    branches, paths, size = _build_branches(sequences, inputs, share, chunks)
    total = sum(len(branch.input_ids) for branch in branches)
    unit = chunks * partition.multiple
    longest = max((len(branch.input_ids) for branch in branches), default=0)
    padding = 0 if longest >= _MIN_LONGEST_BRANCH * partition.cp else _MIN_LONGEST_BRANCH * partition.cp
    padding += -(total + padding) % unit
    if padding:
        branches.append(_Branch(total, 0, np.zeros(padding, np.int64), total + np.arange(padding)))

    by_rank = [[_cp_tokens(b, partition.cp, rank) for b in branches] for rank in range(partition.cp)]
    gathered = np.argsort(np.concatenate([np.concatenate(tokens) for tokens in by_rank]))
    owned = np.concatenate(by_rank[partition.cp_rank])
    local = np.full(len(gathered), -1)
    local[owned] = np.arange(len(owned))
    queries = [local[tokens] for tokens in by_rank[partition.cp_rank]]
    keys: list[Integers] = [gathered[branch.path] for branch in branches]
    batches, order = _batch_branches(queries, keys, device)

    lengths = [len(branch.input_ids) for branch in branches]
    positions = np.concatenate([b.depth + np.arange(n) for b, n in zip(branches, lengths, strict=True)])
    places: list[Integers] = [local[path] for path in paths]
    uses = np.zeros(len(owned), np.int64)
    for indices in places:
        uses[indices[indices >= 0]] += 1
    branched = any(branch.depth for branch in branches)
    input_ids = np.concatenate([branch.input_ids for branch in branches])[owned]
    if images:
        input_ids[input_ids < 0] = images.layout.placeholder_id
    trees = PrefixTrees(
        input_ids=to_device(input_ids, device),
        positions=to_device(positions[owned], device),
        batches=batches,
        order=to_device(order, device),
        boundaries=to_device(np.cumsum([0, *lengths]), device).int(),
        longest=max(lengths),
        size=size,
        pairs=int(positions.sum()) + len(positions),
        subtree_end=to_device(_subtree_ends(branches), device).int() if branched else None,
        chunks=_chunks(lengths, keys, partition, device) if partition.cp > 1 else None,
        columns={
            column.name: torch.tensor(_pack_column(column, values, places, len(owned), rows), device=device)
            for column, values in inputs.items()
            if (rows := entries.get(column.name)) is None or rows
        },
        uses=to_device(uses, device),
        parents=_parents(branches, len(gathered)),
        gathered=gathered,
        images=pack_images(sequences, places, images, len(owned), device) if images else None,
    )
    return trees, places


def _pack_column(
    column: Column,
    values: Sequence[NDArray[Any]],
    places: Sequence[Integers],
    tokens: int,
    entries: Sequence[int] | None,
) -> NDArray[Any]:
    if entries is not None:
        column = replace(column, shape=(len(entries), *column.shape[1:]))
        values = [array.take(entries, axis=1) for array in values]
    packed = column.zeros(tokens)
    for array, indices in zip(values, places, strict=True):
        is_local = indices >= 0
        packed[indices[is_local]] = array[is_local]
    return packed


def to_device(indices: Integers, device: torch.device) -> Tensor:
    return torch.tensor(indices, dtype=torch.int64, device=device)


def _build_branches(
    sequences: Sequence[Integers], inputs: Mapping[Column, Sequence[NDArray[Any]]], share: bool, chunks: int
) -> tuple[list[_Branch], list[Integers], int]:
    """Returns the branches, each sequence's indices in the pack, and the token count without padding."""
    order = list(range(len(sequences)))
    depths = [0] * len(order)  # each sequence's common prefix with the one before it in `order`
    if share:
        keys = [
            token_keys(ids, {column: values[number] for column, values in inputs.items()})
            for number, ids in enumerate(sequences)
        ]
        order.sort(key=lambda number: keys[number].tobytes())
        for earlier, later in pairwise(order):
            depths[later] = common_prefix(keys[earlier], keys[later])
    branches: list[_Branch] = []
    paths: dict[int, Integers] = {}
    path = np.empty(0, np.int64)
    start = size = 0
    for number in order:
        ids, depth = sequences[number], depths[number]
        if depth < len(ids):
            added = np.pad(ids[depth:], (0, (depth - len(ids)) % chunks))
            path = np.concatenate([path[:depth], start + np.arange(len(added))])
            branches.append(_Branch(start, depth, added, path))
            start += len(added)
            size += len(ids) - depth
        paths[number] = path[: len(ids)]
    return branches, [paths[number] for number in range(len(sequences))], size


def _parents(branches: Sequence[_Branch], tokens: int) -> Integers:
    parents = np.arange(tokens) - 1
    for branch in branches:
        parents[branch.start] = branch.path[branch.depth - 1] if branch.depth else -1
    return parents


def _subtree_ends(branches: Sequence[_Branch]) -> Integers:
    ends = np.empty(branches[-1].start + len(branches[-1].input_ids), np.int64)
    for branch in branches:  # the last branch through a token ends its subtree
        ends[branch.path] = branch.start + len(branch.input_ids)
    return ends


def _cp_tokens(branch: _Branch, cp: int, rank: int) -> Integers:
    tokens = branch.start + np.arange(len(branch.input_ids))
    return tokens if cp == 1 else tokens.reshape(2 * cp, -1)[[rank, -1 - rank]].ravel()


def _chunks(lengths: list[int], keys: list[Integers], partition: Partition, device: torch.device) -> Chunks:
    sizes, visible = [], []
    for length, path in zip(lengths, keys, strict=True):
        size = length // (2 * partition.cp)
        for chunks_after in (2 * partition.cp - 1 - partition.cp_rank, partition.cp_rank):
            sizes.append(size)
            visible.append(path[: len(path) - chunks_after * size])
    return Chunks(
        query_offsets=to_device(np.cumsum([0, *sizes]), device).int(),
        key_offsets=to_device(np.cumsum([0, *map(len, visible)]), device).int(),
        keys=to_device(np.concatenate(visible), device),
    )


def _batch_branches(
    queries: list[Integers], keys: list[Integers], device: torch.device
) -> tuple[tuple[BranchBatch, ...], Integers]:
    def size_class(length: int) -> int:
        return math.ceil(math.log(max(length, 8), 1.5))

    def stack(rows: list[Integers]) -> Tensor:
        width = max(map(len, rows))
        return to_device(np.stack([row[np.minimum(np.arange(width), len(row) - 1)] for row in rows]), device)

    classes = defaultdict(list)
    for branch, (query, path) in enumerate(zip(queries, keys, strict=True)):
        classes[len(query) == len(path), size_class(len(query)), size_class(len(path))].append(branch)
    batches, order, filled = [], np.empty(sum(map(len, queries)), np.int64), 0
    for (square, _, _), members in classes.items():
        batch = BranchBatch(stack([queries[m] for m in members]), stack([keys[m] for m in members]), square)
        batches.append(batch)
        for member in members:
            order[queries[member]] = filled + np.arange(len(queries[member]))
            filled += batch.queries.shape[1]
    return tuple(batches), order
