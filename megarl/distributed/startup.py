"""Joins a job, and sets up this process's device, network interface, threads and process groups."""

import json
import os
import resource
import socket
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cache
from typing import TypeVar, cast

import psutil
import torch
import torch.distributed as dist

from megarl.compat.openmp import throttle_if_requested_too_late
from megarl.distributed.layout import Layout
from megarl.distributed.ranks import DEVICE_TIMEOUT, Job, Mesh
from megarl.errors import RunError, UserError

T = TypeVar("T")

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
    """This node's address for other nodes, which is on the interface that leads to `MASTER_ADDR`."""
    with socket.socket(type=socket.SOCK_DGRAM) as udp:
        udp.connect((os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])))  # sends nothing
        return str(udp.getsockname()[0])


def loopback_only() -> dict[str, str]:
    """The environment variables that make gloo and NCCL listen only on loopback."""
    return dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), socket.if_indextoname(1))


def from_first_rank(name: str, compute: Callable[[], T]) -> T:
    """Runs `compute` on rank 0, and returns its JSON result on all ranks, even before they join the job."""
    if (world := world_size()) == 1:
        return compute()
    store = _job_store(world)
    if int(os.environ["RANK"]) == 0:
        try:
            store.set(name, json.dumps({"value": compute()}))
        except UserError as error:
            store.set(name, json.dumps({"error": str(error)}))
    shared = json.loads(store.get(name))
    if "error" in shared:
        raise UserError(shared["error"])
    return cast(T, shared["value"])


def raise_open_files_limit() -> None:
    """Raises the soft limit, often 1,024, to the hard limit, as a large job's sockets alone exceed it.

    It also does so for torchrun's agent, which on the first node hosts the store that all ranks connect to.
    """
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    if "TORCHELASTIC_RUN_ID" in os.environ:
        with suppress(OSError):  # a wrapper may have started this rank as another user
            _, hard = resource.prlimit(os.getppid(), resource.RLIMIT_NOFILE)
            resource.prlimit(os.getppid(), resource.RLIMIT_NOFILE, (hard, hard))


def _is_one_node(world: int) -> bool:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1)) == world


@cache
def _job_store(world: int) -> dist.Store:
    """Connects to torchrun's store if there is one. Otherwise rank 0 hosts it, on loopback if on one node."""
    raise_open_files_limit()
    rank = int(os.environ["RANK"])
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" or not _is_one_node(world):
        store, *_ = next(dist.rendezvous("env://"))
    else:
        port = int(os.environ.get("MEGARL_STORE_PORT") or os.environ["MASTER_PORT"])  # see cli/torchrun.py
        # `TCPStore` listens on all interfaces, whatever address it is given, unless it gets a socket.
        listening = socket.create_server(("127.0.0.1", port)).detach() if rank == 0 else None
        timeout = timedelta(seconds=_JOIN_SECONDS)
        store = dist.TCPStore("127.0.0.1", port, world, rank == 0, timeout, master_listen_fd=listening)
    return _fresh_keys(dist.PrefixStore("megarl", store), rank, world)


def _choose_interface(world: int) -> None:
    """Picks gloo's interface. Its default, the host name's address, may be loopback and so unreachable."""
    if _is_one_node(world):
        for name, value in loopback_only().items():
            os.environ.setdefault(name, value)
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
    """Prefixes the store's keys for this launch, because torchrun's store keeps its keys across restarts.

    Nodes count restarts differently, so each rank draws a ticket, which rank 0 answers with the prefix.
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
    """Starts NCCL. As in Megatron, a group connects on first use, as offloading cannot free its buffers."""
    os.environ.setdefault("TORCH_DIST_USE_NCCL2", "0")  # torch 2.15's new back end connects them all
    torch.cuda.set_device(device)
    torch.backends.cuda.enable_cudnn_sdp(False)  # it builds a plan for each new shape, and ours never repeat
    dist.init_process_group("nccl", store=store, rank=rank, world_size=world, timeout=DEVICE_TIMEOUT)
    dist.all_reduce(torch.zeros(1, device=device))  # else the first batch of sends would need every rank


def _share_cores() -> None:
    """Divides the cores among the node's ranks. torchrun gives each one thread, unless a number is set."""
    workers = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    with suppress(psutil.Error):
        if workers > 1 and "OMP_NUM_THREADS" not in psutil.Process(os.getppid()).environ():
            cores = min(len(os.sched_getaffinity(0)), psutil.cpu_count(logical=False) or 1)
            torch.set_num_threads(max(1, cores // workers))


@contextmanager
def open_job(world: int) -> Iterator[Job]:
    """Joins the job that torchrun started, or creates a job of only this process."""
    # SGLang defaults to 0, and two NCCL users of one GPU should agree.
    os.environ.setdefault("NCCL_CUMEM_ENABLE", "0")
    raise_open_files_limit()
    _choose_interface(world)
    _share_cores()
    device = local_device()
    store: dist.Store = dist.HashStore()
    rank = 0
    if world > 1:
        store, rank = _job_store(world), int(os.environ["RANK"])
        _job_store.cache_clear()  # a later job of this process needs keys of its own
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
