"""`megarl torchrun`: torchrun, with a rendezvous that nobody else can reach.

By itself, torchrun listens on every interface, also for a job of one node, and unpickles what its store
holds. Here its nodes meet in a file, and the only store is that of rank 0, from which nothing is unpickled.
"""

import fcntl
import os
import signal
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
from torch.distributed import run
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from megarl.errors import UserError
from megarl.processes.claimed_folder import claimed_folder

_LOCAL_LOCKS = {"localflock", "nolock", "local_lock=flock", "local_lock=all"}  # Lustre's and NFS's options


def torchrun(arguments: Sequence[str]) -> int:
    """Returns the status of the first rank that has failed, or 0."""
    options = run.parse_args(list(arguments))
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "1800")  # else 30 s to save after SIGTERM
    options.standalone, options.rdzv_backend = False, "c10d"
    options.rdzv_conf = ",".join(filter(None, [options.rdzv_conf, "store_type=file"]))
    options.signals_to_handle = "SIGTERM,SIGHUP,SIGQUIT"
    with ExitStack() as stack:
        if run.parse_min_max_nnodes(options.nnodes)[1] == 1:
            folder = stack.enter_context(claimed_folder(Path(tempfile.gettempdir()), "megarl-rendezvous-"))
            options.rdzv_endpoint, options.local_addr = str(folder / "store"), "127.0.0.1"
        elif not (os.path.isabs(options.rdzv_endpoint) and Path(options.rdzv_endpoint).parent.is_dir()):
            raise UserError(
                "several nodes meet in a file: give --rdzv-endpoint the whole path of a new one, "
                "in a folder that all nodes share and only you can write to"
            )
        elif not _locks_across_nodes(Path(options.rdzv_endpoint).parent):
            raise UserError(
                f"the nodes cannot meet in {options.rdzv_endpoint}, as its file system has no flock across "
                "nodes. Name another shared folder in --rdzv-endpoint, or for Slurm in MEGARL_RENDEZVOUS"
            )
        signal.signal(signal.SIGINT, _pass_on_once)
        try:
            run.run(options)
        except ChildFailedError as failure:  # the rank has said why
            status = failure.get_first_failure()[1].exitcode
            return status if status > 0 else 128 - status
        except SignalException as signalled:
            return 128 + signalled.sigval
    return 0


def _locks_across_nodes(folder: Path) -> bool:
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
    except OSError:
        return False
    mounts = [
        each for each in psutil.disk_partitions(all=True) if folder.resolve().is_relative_to(each.mountpoint)
    ]
    return _LOCAL_LOCKS.isdisjoint(max(mounts, key=lambda each: len(each.mountpoint)).opts.split(","))


def _pass_on_once(number: int, frame: object) -> None:
    """torchrun would exit with 1 even though its ranks have saved and stopped. A second Ctrl-C is its own."""
    signal.signal(signal.SIGINT, _end_ranks)
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            child.send_signal(signal.SIGINT)


def _end_ranks(number: int, frame: object) -> None:
    raise SignalException("interrupted", signal.SIGINT)
