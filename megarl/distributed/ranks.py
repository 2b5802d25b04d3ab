"""The three kinds of ranks: all of a job's, those that train, and those that generate."""

import os
import socket
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from megarl.distributed.groups import HostGroup
from megarl.distributed.layout import Layout
from megarl.distributed.open_files import check_room_for_gloo_group

# Ranks wait here for the slowest rollout. Whatever they wait for has a deadline of its own.
_HOST_TIMEOUT = timedelta(days=7)
# A new group does not inherit the default group's time-out: torch gives it 10 minutes, and Megatron 30.
DEVICE_TIMEOUT = timedelta(hours=1)  # an export waits for the disk


def new_host_group(ranks: range) -> Any:
    if dist.get_rank() in ranks:
        check_room_for_gloo_group(len(ranks))
    return dist.new_group(list(ranks), backend="gloo", timeout=_HOST_TIMEOUT)


def new_device_group(ranks: Iterable[int]) -> Any:
    """Over NCCL on GPUs."""
    return dist.new_group(list(ranks), timeout=DEVICE_TIMEOUT)


class Job(HostGroup):
    """Every process that torchrun started.

    All ranks call `trainers` and `replicas` together. If some do not train, that must be before any model
    is built: from then on, torch's default group on a trainer holds the trainers alone.
    """

    def __init__(self, device: torch.device, store: dist.Store) -> None:
        super().__init__(new_host_group(range(dist.get_world_size())))
        self.device, self.store = device, store
        self.device_group: Any = dist.group.WORLD  # the same ranks, over NCCL on GPUs
        names = self.gather((socket.gethostname(), os.environ.get("GROUP_RANK")))
        numbers = {name: number for number, name in enumerate(dict.fromkeys(names))}
        self.nodes = tuple(numbers[name] for name in names)  # each rank's node

    def trainers(self, layout: Layout) -> "Mesh | None":
        """The first `layout.world` ranks train. The others get None."""
        if layout.world == self.size:
            return Mesh(self, layout, self.group, self.device_group)
        ranks = range(layout.world)
        on_host, on_device = new_host_group(ranks), new_device_group(ranks)
        return Mesh(self, layout, on_host, on_device) if self.rank in ranks else None

    def replicas(self, ranks: range, tp: int) -> "Replicas | None":
        """These ranks generate, and each run of `tp` of them is a replica. The others get None."""
        everyone = self.group if len(ranks) == self.size else new_host_group(ranks)
        each = [new_host_group(ranks[start : start + tp]) for start in range(0, len(ranks), tp)]
        if self.rank not in ranks:
            return None
        return Replicas(self, ranks, everyone, HostGroup(each[ranks.index(self.rank) // tp]))


class Mesh(HostGroup):
    """The ranks that train, divided by a layout. A rank has the same number here as in the job."""

    def __init__(self, job: Job, layout: Layout, group: Any, device_group: Any) -> None:
        super().__init__(group)
        self.job, self.layout, self.device = job, layout, job.device
        self.at = layout.coordinates(self.rank)
        self.device_group = device_group
        self._take_device_back: Callable[[], None] | None = None

    @property
    def is_device_lent(self) -> bool:
        return self._take_device_back is not None

    def lend_device(self, take_back: Callable[[], None]) -> None:
        """Notes that a colocated engine holds device memory, which `take_back` returns to the trainer."""
        self._take_device_back = take_back

    def claim_device(self) -> None:
        """Brings all of the trainer back to the device, if it is away. All ranks call this together."""
        take_back, self._take_device_back = self._take_device_back, None
        if take_back:
            take_back()


class Replicas(HostGroup):
    """The ranks that generate. Each replica is one copy of the model, and its first rank leads it."""

    def __init__(self, job: Job, ranks: range, group: Any, own: HostGroup) -> None:
        super().__init__(group)
        self.job, self.device = job, job.device
        self.ranks = ranks  # as numbered in the job
        self.leaders = ranks[:: own.size]
        self.own = own  # this rank's replica
