"""`megarl torchrun`: torchrun with a rendezvous that is not reachable over the network.

Plain torchrun listens on every interface, even for one node, and unpickles the contents of its store. Here
the nodes rendezvous through a file. The only TCP store is rank 0's, and nothing from it is unpickled.
"""

import fcntl
import os
import signal
import socket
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

_LOCAL_LOCK_OPTIONS = {"localflock", "nolock", "local_lock=flock", "local_lock=all"}  # Lustre and NFS


def torchrun(arguments: Sequence[str]) -> int:
    """Runs the job. Returns the exit status of the first rank that failed, or 0."""
    options = run.parse_args(list(arguments))
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "1800")  # time to save after SIGTERM
    options.standalone, options.rdzv_backend = False, "c10d"
    options.rdzv_conf = ",".join(filter(None, [options.rdzv_conf, "store_type=file"]))
    options.signals_to_handle = "SIGTERM,SIGHUP,SIGQUIT"
    with ExitStack() as stack:
        if run.parse_min_max_nnodes(options.nnodes)[1] == 1:
            folder = stack.enter_context(claimed_folder(Path(tempfile.gettempdir()), "megarl-rendezvous-"))
            options.rdzv_endpoint, options.local_addr = str(folder / "store"), "127.0.0.1"
            # torchrun frees its MASTER_PORT seconds before rank 0 listens there, and another process may
            # take it. This port stays reserved, and rank 0 can still bind it, as nothing listens on it here.
            reserved = stack.enter_context(socket.socket())
            reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            reserved.bind(("127.0.0.1", 0))
            os.environ["MEGARL_STORE_PORT"] = str(reserved.getsockname()[1])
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
        signal.signal(signal.SIGINT, _forward_first_interrupt)
        try:
            run.run(options)
        except ChildFailedError as failure:  # the rank has already printed its error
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
    path, mounts = folder.resolve(), psutil.disk_partitions(all=True)
    above = [mount for mount in mounts if path.is_relative_to(mount.mountpoint)]
    return _LOCAL_LOCK_OPTIONS.isdisjoint(max(above, key=lambda mount: len(mount.mountpoint)).opts.split(","))


def _forward_first_interrupt(number: int, frame: object) -> None:
    """Forwards Ctrl-C to the ranks: torchrun would exit with 1 even if they saved. A second one aborts."""
    signal.signal(signal.SIGINT, _end_ranks)
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            child.send_signal(signal.SIGINT)


def _end_ranks(number: int, frame: object) -> None:
    raise SignalException("interrupted", signal.SIGINT)
