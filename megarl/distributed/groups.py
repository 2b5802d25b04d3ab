"""Communication among ranks on the host."""

import itertools
import os
import socket
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from megarl.distributed.layout import Layout
from megarl.errors import UserError

T = TypeVar("T")

# Ranks wait here for the slowest rollout. Whatever they wait for has a deadline of its own.
_HOST_TIMEOUT = timedelta(days=7)
_SHOW_SECONDS = 10


class HostGroup:
    """Ranks that exchange metadata and wait over gloo. A waiting NCCL kernel would occupy the GPU."""

    def __init__(self, group: Any) -> None:
        self.group = group
        self.rank: int = group.rank()
        self.size: int = group.size()

    def gather(self, value: T) -> list[T]:
        """Every member's value, on every member."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.group)
        return values

    def first(self, problem: str | None) -> str | None:
        """The problem of the first member that has one, on every member, so that all act alike."""
        return next(filter(None, self.gather(problem)), None)

    def broadcast(self, value: T | None) -> T:
        """The first member's value, on every member."""
        box: list[Any] = [value]
        if self.size > 1:
            dist.broadcast_object_list(box, group_src=0, group=self.group)
        return box[0]

    def barrier(self) -> None:
        dist.barrier(group=self.group)


class Mesh(HostGroup):
    """All the ranks of a job."""

    def __init__(self, layout: Layout, device: torch.device, store: dist.Store) -> None:
        super().__init__(dist.new_group(backend="gloo", timeout=_HOST_TIMEOUT))
        self.layout = layout
        self.device = device
        self.at = layout.coordinates(self.rank)
        self.store = store
        self._counters = itertools.count()
        names = self.gather((socket.gethostname(), os.environ.get("GROUP_RANK")))
        numbers = {name: number for number, name in enumerate(dict.fromkeys(names))}
        self.nodes = tuple(numbers[name] for name in names)  # each rank's node

    def split(self, size: int) -> HostGroup:
        """This rank's group, when all are divided into runs of `size`."""
        return HostGroup(dist.new_subgroups(size, backend="gloo", timeout=_HOST_TIMEOUT)[0])

    def new_counter(self) -> Callable[[], int]:
        """All ranks call this together. Whichever of them calls the result gets the next of 0, 1, 2, ..."""
        key = f"counter/{next(self._counters)}"
        return lambda: self.store.add(key, 1) - 1


def check_shared(folder: Path, key: str, ranks: HostGroup) -> None:
    """Rank 0 leaves a file, which all must see. A network file system may take a moment to show it."""
    probe = ranks.broadcast(folder / f".probe-{uuid.uuid4().hex}")
    if ranks.rank == 0:
        with suppress(OSError):
            probe.touch()
    if not ranks.broadcast(probe.exists()):
        raise UserError(f"{key}: cannot write to {folder}")
    deadline = time.monotonic() + _SHOW_SECONDS
    while not (seen := probe in folder.glob(".probe-*")) and time.monotonic() < deadline:
        time.sleep(0.2)
    blind = ranks.first(None if seen else f"rank {ranks.rank} on {socket.gethostname()}")
    if ranks.rank == 0:
        probe.unlink()
    if blind:
        raise UserError(f"{blind} does not see rank 0's files in {folder}; {key} must be shared by all nodes")
