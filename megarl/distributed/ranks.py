"""The three sets of ranks: the whole job, the ranks that train, and the ranks that generate."""

import os
import resource
import socket
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import psutil
import torch
import torch.distributed as dist

from megarl.distributed.groups import HostGroup
from megarl.distributed.layout import Layout
from megarl.errors import UserError

# Ranks wait in gloo collectives for the slowest rollout. The work that they wait for has its own timeouts.
_HOST_TIMEOUT = timedelta(days=7)
# A new group does not inherit the default group's timeout: torch gives it 10 minutes, and Megatron 30.
DEVICE_TIMEOUT = timedelta(hours=1)  # an export waits for the disk
_GLOO_EXTRA_FILES = 3  # descriptors that a gloo group holds, besides a socket for each member


def check_room_for_gloo_group(size: int) -> None:
    """Checks the open-file limit, or gloo would fail halfway through connecting and name no remedy."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = psutil.Process().num_fds() + size + _GLOO_EXTRA_FILES
    if needed > limit:
        raise UserError(
            f"connecting {size} ranks takes at least {needed:,} open files, but this process may have only "
            f"{limit:,}. Raise the hard limit (`ulimit -Hn`): in Docker with --ulimit nofile=1048576, "
            "and under Slurm with LimitNOFILE in slurmd's service"
        )


def new_host_group(ranks: range) -> Any:
    if dist.get_rank() in ranks:
        check_room_for_gloo_group(len(ranks))
    return dist.new_group(list(ranks), backend="gloo", timeout=_HOST_TIMEOUT)


class Job(HostGroup):
    """All the processes that torchrun started.

    All ranks call `trainers` and `replicas` together. If some ranks do not train, the calls must come
    before any model is built, because torch's default group on a trainer then holds only the trainers.
    """

    def __init__(self, device: torch.device, store: dist.Store) -> None:
        super().__init__(new_host_group(range(dist.get_world_size())))
        self.device, self.store = device, store
        self.device_group: Any = dist.group.WORLD  # the same ranks, over NCCL on GPUs
        names = self.gather((socket.gethostname(), os.environ.get("GROUP_RANK")))
        numbers = {name: number for number, name in enumerate(dict.fromkeys(names))}
        self.nodes = tuple(numbers[name] for name in names)  # each rank's node

    def trainers(self, layout: Layout) -> "Mesh | None":
        """Creates the `Mesh` of the first `layout.world` ranks. Returns None on the other ranks."""
        if layout.world == self.size:
            return Mesh(self, layout, self.group, self.device_group)
        ranks = range(layout.world)
        on_host, on_device = new_host_group(ranks), dist.new_group(list(ranks), timeout=DEVICE_TIMEOUT)
        return Mesh(self, layout, on_host, on_device) if self.rank in ranks else None

    def replicas(self, ranks: range, tp: int) -> "Replicas | None":
        """Divides `ranks` into replicas of `tp` consecutive ranks. Returns None on the other ranks."""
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
        """Restores the trainer's offloaded memory, if the device is lent. All ranks call this together."""
        take_back, self._take_device_back = self._take_device_back, None
        if take_back:
            take_back()


class Replicas(HostGroup):
    """The ranks that generate. Each replica is one copy of the model, and its first rank is its leader."""

    def __init__(self, job: Job, ranks: range, group: Any, own: HostGroup) -> None:
        super().__init__(group)
        self.job, self.device = job, job.device
        self.ranks = ranks  # as numbered in the job
        self.leaders = ranks[:: own.size]
        self.own = own  # this rank's replica
