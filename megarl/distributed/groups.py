"""Collectives on Python objects, which run on the CPU over gloo."""

import operator
import socket
import time
import uuid
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import torch.distributed as dist

from megarl.errors import UserError

T = TypeVar("T")

_VISIBILITY_SECONDS = 10  # for a new file to appear on a network file system


class HostGroup:
    """A group of ranks that exchange metadata and wait for each other over gloo.

    It avoids NCCL, whose waiting kernels would occupy the GPU. All members call each method together.
    """

    def __init__(self, group: Any) -> None:
        self.group = group
        self.rank: int = group.rank()
        self.size: int = group.size()

    def gather(self, value: T) -> list[T]:
        """Returns all members' values on every member. The result grows with the group: prefer `reduce`."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.group)
        return values

    def gather_on_first(self, value: T) -> list[T]:
        """Returns all members' values on the first member, and an empty list on the others."""
        values: list[Any] = [value] * self.size if self.rank == 0 else []
        if self.size > 1:
            dist.gather_object(value, values or None, group_dst=0, group=self.group)
        return values

    def merge(self, own: Mapping[int, T]) -> dict[int, T]:
        """Returns all members' entries on every member, sorted by key. Use it only for ids and lengths."""
        return dict(sorted((self.reduce(dict(own), operator.or_) or {}).items()))

    def reduce(self, value: T | None, combine: Callable[[T, T], T]) -> T | None:
        """Combines the members' values in rank order, skipping None. Every member gets the result.

        Values go up a binary tree and the result comes down, so no member handles more than six messages.
        """
        parent, children = _place_in_tree(self.rank, self.size)
        for child in children:
            theirs = self._receive(child)
            if theirs is not None:
                value = theirs if value is None else combine(value, theirs)
        if parent is not None:
            self._send(value, parent)
            value = self._receive(parent)
        for child in children:
            self._send(value, child)
        return value

    def first(self, problem: str | None) -> str | None:
        """Returns the problem of the lowest rank that has one, so that all members react in the same way."""
        return self.reduce(problem, lambda earlier, later: earlier)

    def add_up(self, values: Mapping[str, float]) -> dict[str, float]:
        """Sums the members' values by name. A member may lack some of the names."""
        return self.reduce(dict(values), _add_by_name) or {}

    def broadcast(self, value: T | None, source: int = 0) -> T:
        """Returns the value of the member `source` on every member."""
        box: list[Any] = [value]
        if self.size > 1:
            dist.broadcast_object_list(box, group_src=source, group=self.group)
        return box[0]

    def barrier(self) -> None:
        dist.barrier(group=self.group)

    def _send(self, value: object, member: int) -> None:
        dist.send_object_list([value], group_dst=member, group=self.group)

    def _receive(self, member: int) -> Any:
        box = [None]
        dist.recv_object_list(box, group_src=member, group=self.group)
        return box[0]


def _place_in_tree(rank: int, size: int) -> tuple[int | None, list[int]]:
    """A rank's parent and children. A subtree is a range of ranks: its root, then two halves of the rest."""
    parent, subtree = None, range(size)
    while True:
        root, rest = subtree[0], subtree[1:]
        halves = rest[: len(rest) // 2], rest[len(rest) // 2 :]
        if root == rank:
            return parent, [half[0] for half in halves if half]
        parent, subtree = root, halves[0] if rank in halves[0] else halves[1]


def _add_by_name(first: dict[str, float], second: dict[str, float]) -> dict[str, float]:
    return {name: first.get(name, 0) + second.get(name, 0) for name in first | second}


def check_shared(folder: Path, key: str, ranks: HostGroup) -> None:
    """Checks that all ranks see a file that rank 0 writes to `folder`. Errors blame the setting `key`."""
    marker = ranks.broadcast(folder / f".probe-{uuid.uuid4().hex}")
    if ranks.rank == 0:
        with suppress(OSError):
            marker.touch()
    if not ranks.broadcast(marker.exists()):
        raise UserError(f"{key}: cannot write to {folder}")
    deadline = time.monotonic() + _VISIBILITY_SECONDS
    while not (seen := marker in folder.glob(".probe-*")) and time.monotonic() < deadline:
        time.sleep(0.2)
    unshared = ranks.first(None if seen else f"rank {ranks.rank} on {socket.gethostname()}")
    if ranks.rank == 0:
        marker.unlink()
    if unshared:
        raise UserError(
            f"{unshared} does not see rank 0's files in {folder}; {key} must be shared by all nodes"
        )
