"""This process's device, its place among the ranks, and host-side communication."""

import itertools
import os
import socket
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import psutil
import torch
import torch.distributed as dist

from megarl.config import ParallelConfig
from megarl.errors import RunError, UserError

T = TypeVar("T")

# Ranks wait here for the slowest rollout. Whatever they wait for has a deadline of its own.
_HOST_TIMEOUT = timedelta(days=7)
_DEVICE_TIMEOUT = timedelta(hours=1)  # an export waits for the disk
_SHOW_SECONDS, _JOIN_SECONDS = 10, 1800


@dataclass(frozen=True)
class Coordinates:
    tp: int
    cp: int
    dp: int
    pp: int
    etp: int
    ep: int


@dataclass(frozen=True)
class Layout:
    """How the trainer divides `world` ranks. It needs no process group, so it can plan any size."""

    world: int = 1
    tp: int = 1
    pp: int = 1
    vpp: int = 1
    cp: int = 1
    ep: int = 1
    etp: int = 1
    sequence: bool = False

    @classmethod
    def of(cls, config: ParallelConfig, world: int) -> "Layout":
        sequence = config.sequence and config.tp > 1
        etp = config.etp or config.tp
        return cls(world, config.tp, config.pp, config.vpp, config.cp, config.ep, etp, sequence)

    @property
    def dp(self) -> int:
        return self.world // (self.tp * self.cp * self.pp)

    def coordinates(self, rank: int) -> Coordinates:
        """Megatron's default order: TP varies fastest and PP slowest, for dense and expert layers."""
        pp, within = divmod(rank, self.world // self.pp)
        return Coordinates(
            tp=within % self.tp,
            cp=within // self.tp % self.cp,
            dp=within // (self.tp * self.cp),
            pp=pp,
            etp=within % self.etp,
            ep=within // self.etp % self.ep,
        )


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
    blind = ranks.gather(None if seen else f"rank {ranks.rank} on {socket.gethostname()}")
    if ranks.rank == 0:
        probe.unlink()
    if who := next(filter(None, blind), None):
        raise UserError(f"{who} does not see rank 0's files in {folder}; {key} must be shared by all nodes")


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def local_device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    index, count = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
    if index >= count:
        raise UserError(f"this node has {count} visible GPUs; start at most that many processes on it")
    return torch.device("cuda", index)


def node_address() -> str:
    """Where other nodes reach this one: on the interface that leads to the job's rendezvous."""
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])))  # sends nothing
        return str(probe.getsockname()[0])


def _choose_interface(world: int) -> None:
    """gloo listens where the host's name points, which may be a loopback address that others cannot reach."""
    if int(os.environ.get("LOCAL_WORLD_SIZE", 1)) == world:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))  # loopback
        return
    with suppress(OSError):
        if not socket.gethostbyname(socket.gethostname()).startswith("127."):
            return
    with suppress(OSError, KeyError):
        own = node_address()
        for interface, addresses in psutil.net_if_addrs().items():
            if any(each.address == own for each in addresses):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)


def _fresh_keys(store: dist.Store, rank: int, world: int) -> dist.Store:
    """torchrun's store keeps its keys across restarts, and its nodes count restarts differently.

    So each rank draws a ticket, which rank 0 answers with a prefix for this launch.
    """
    if rank:
        prefix = store.get(f"ticket/{store.add('tickets', 1)}").decode()
        store.add(f"{prefix}/joined", 1)
        return dist.PrefixStore(prefix, store)
    prefix, answered = uuid.uuid4().hex, 0
    deadline = time.monotonic() + _JOIN_SECONDS
    while (joined := 1 + store.add(f"{prefix}/joined", 0)) < world:
        if time.monotonic() > deadline:
            raise RunError(f"only {joined} of {world} ranks have started")
        for ticket in range(answered + 1, (answered := store.add("tickets", 0)) + 1):
            store.compare_set(f"ticket/{ticket}", "", prefix)
        time.sleep(0.02)
    return dist.PrefixStore(prefix, store)


def _start_cuda(device: torch.device, store: dist.Store, rank: int, world: int) -> None:
    """Groups connect only when used, as under Megatron's own start: no offload frees NCCL's buffers."""
    os.environ.setdefault("TORCH_DIST_USE_NCCL2", "0")  # torch 2.15's new back end connects them all
    torch.cuda.set_device(device)
    torch.backends.cuda.enable_cudnn_sdp(False)  # it builds a plan for each new shape, and ours never repeat
    dist.init_process_group("nccl", store=store, rank=rank, world_size=world, timeout=_DEVICE_TIMEOUT)
    dist.all_reduce(torch.zeros(1, device=device))  # else the first batch of sends would need every rank


def _share_cores() -> None:
    """torchrun gives each of several workers one thread, unless the user has set a number."""
    workers = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    with suppress(psutil.Error):
        if workers > 1 and "OMP_NUM_THREADS" not in psutil.Process(os.getppid()).environ():
            cores = min(len(os.sched_getaffinity(0)), psutil.cpu_count(logical=False) or 1)
            torch.set_num_threads(max(1, cores // workers))


@contextmanager
def open_mesh(layout: Layout) -> Iterator[Mesh]:
    """Joins the job that torchrun started, or forms one of this process alone."""
    # SGLang defaults to 0, and two NCCL users of one GPU should agree.
    os.environ.setdefault("NCCL_CUMEM_ENABLE", "0")
    _choose_interface(layout.world)
    _share_cores()
    device = local_device()
    store: dist.Store = dist.HashStore()
    rank = 0
    if layout.world > 1:
        store, rank, _ = next(dist.rendezvous("env://"))
        store = _fresh_keys(dist.PrefixStore("megarl", store), rank, layout.world)
    if device.type == "cuda":
        _start_cuda(device, store, rank, layout.world)
    else:
        dist.init_process_group("gloo", store=store, rank=rank, world_size=layout.world)
    mesh = Mesh(layout, device, store)
    try:
        yield mesh
    except BaseException:
        if layout.world == 1:  # other ranks may never come, and tearing down would wait for them
            dist.destroy_process_group()
        raise
    mesh.barrier()
    dist.destroy_process_group()
