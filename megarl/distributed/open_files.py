"""The limit on a process's open files, which a large job passes with its sockets alone."""

import os
import resource
from contextlib import suppress

import psutil

from megarl.errors import UserError

_BESIDE_SOCKETS = 3  # descriptors that a gloo group holds, apart from one for each member


def raise_open_files_limit() -> None:
    """To the hard limit, from a soft one that is often 1,024. Under torchrun, also that of this node's agent.

    The first node's agent hosts the job's store, and so holds connections from every rank.
    """
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    if "TORCHELASTIC_RUN_ID" in os.environ:
        with suppress(OSError):  # a wrapper may have started this rank as another user
            _, hard = resource.prlimit(os.getppid(), resource.RLIMIT_NOFILE)
            resource.prlimit(os.getppid(), resource.RLIMIT_NOFILE, (hard, hard))


def check_room_for_gloo_group(size: int) -> None:
    """Without room, gloo would fail halfway through connecting, with a message that names no remedy."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = psutil.Process().num_fds() + size + _BESIDE_SOCKETS
    if needed > limit:
        raise UserError(
            f"connecting {size} ranks takes at least {needed:,} open files, but this process may have only "
            f"{limit:,}. Raise the hard limit (`ulimit -Hn`): in Docker with --ulimit nofile=1048576, "
            "and under Slurm with LimitNOFILE in slurmd's service"
        )
