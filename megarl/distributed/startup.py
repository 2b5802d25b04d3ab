"""Joining a job: this process's device, network interface, threads and process groups."""

import os
import socket
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil
import torch
import torch.distributed as dist

from megarl.compat.openmp import throttle_if_requested_too_late
from megarl.distributed.layout import Layout
from megarl.distributed.open_files import raise_open_files_limit
from megarl.distributed.ranks import DEVICE_TIMEOUT, Job, Mesh
from megarl.errors import RunError, UserError

_JOIN_SECONDS = 1800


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
    if rank > 0:
        prefix = store.get(f"ticket/{store.add('tickets', 1)}").decode()
        store.add(f"{prefix}/joined", 1)
        return dist.PrefixStore(prefix, store)
    prefix, answered = uuid.uuid4().hex, 0
    deadline = time.monotonic() + _JOIN_SECONDS
    while (joined := 1 + store.add(f"{prefix}/joined", 0)) < world:
        if time.monotonic() > deadline:
            raise RunError(f"only {joined} of {world} ranks have started")
        drawn = store.add("tickets", 0)
        for ticket in range(answered + 1, drawn + 1):
            store.compare_set(f"ticket/{ticket}", "", prefix)
        answered = drawn
        time.sleep(0.02)
    return dist.PrefixStore(prefix, store)


def _start_cuda(device: torch.device, store: dist.Store, rank: int, world: int) -> None:
    """Groups connect only when used, as under Megatron's own start: no offload frees NCCL's buffers."""
    os.environ.setdefault("TORCH_DIST_USE_NCCL2", "0")  # torch 2.15's new back end connects them all
    torch.cuda.set_device(device)
    torch.backends.cuda.enable_cudnn_sdp(False)  # it builds a plan for each new shape, and ours never repeat
    dist.init_process_group("nccl", store=store, rank=rank, world_size=world, timeout=DEVICE_TIMEOUT)
    dist.all_reduce(torch.zeros(1, device=device))  # else the first batch of sends would need every rank


def _share_cores() -> None:
    """torchrun gives each of several workers one thread, unless the user has set a number."""
    workers = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    with suppress(psutil.Error):
        if workers > 1 and "OMP_NUM_THREADS" not in psutil.Process(os.getppid()).environ():
            cores = min(len(os.sched_getaffinity(0)), psutil.cpu_count(logical=False) or 1)
            torch.set_num_threads(max(1, cores // workers))


@contextmanager
def open_job(world: int) -> Iterator[Job]:
    """Joins the job that torchrun started, or forms one of this process alone."""
    # SGLang defaults to 0, and two NCCL users of one GPU should agree.
    os.environ.setdefault("NCCL_CUMEM_ENABLE", "0")
    raise_open_files_limit()
    _choose_interface(world)
    _share_cores()
    device = local_device()
    store: dist.Store = dist.HashStore()
    rank = 0
    if world > 1:
        store, rank, _ = next(dist.rendezvous("env://"))
        store = _fresh_keys(dist.PrefixStore("megarl", store), rank, world)
    if device.type == "cuda":
        _start_cuda(device, store, rank, world)
    else:
        if torch.get_num_threads() > 1:
            throttle_if_requested_too_late()
        dist.init_process_group("gloo", store=store, rank=rank, world_size=world, timeout=DEVICE_TIMEOUT)
    job = Job(device, store)
    try:
        yield job
    except BaseException:
        if world == 1:  # other ranks may never come, and tearing down would wait for them
            dist.destroy_process_group()
        raise
    job.barrier()
    dist.destroy_process_group()


@contextmanager
def open_mesh(layout: Layout) -> Iterator[Mesh]:
    """Joins a job in which every rank trains."""
    with open_job(layout.world) as job:
        mesh = job.trainers(layout)
        assert mesh is not None
        yield mesh
