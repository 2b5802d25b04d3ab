"""Keeps OpenMP's threads from spinning while they wait.

By default libgomp, which torch 2.13 and 2.15 load, spins for milliseconds at the end of each operation. On a
busy machine, that takes the core from the very thread that is being waited for. libgomp reads its settings
once, as it loads, and has no call that changes them.
"""

import ctypes
import os
import sys
import threading
from functools import cache

# A brief spin bridges the gap between two operations, where sleeping would cost a wake-up for each.
# `tools/benchmarks/busy.py` compares the counts.
_SETTINGS = {"OMP_WAIT_POLICY": "PASSIVE", "GOMP_SPINCOUNT": "1000"}
_USER_SETTINGS = (*_SETTINGS, "KMP_BLOCKTIME")

_torch_loaded_first = False


def request_passive_waiting() -> None:
    """Sets passive waiting for this process and its children, unless the user has chosen a wait policy."""
    global _torch_loaded_first
    if not any(name in os.environ for name in _USER_SETTINGS):
        os.environ.update(_SETTINGS)
        _torch_loaded_first = "torch" in sys.modules


@cache
def throttle_if_requested_too_late() -> None:
    """Limits the spinning if a script imported torch before megarl, so that the settings came too late.

    libgomp cuts its spin to 100 rounds while it manages more threads than there are cores. So this starts a
    team of that size, and leaves it asleep.
    """
    if not _torch_loaded_first:
        return
    libraries = ctypes.CDLL(sys.modules["torch._C"].__file__)  # also finds symbols of its dependencies
    if not hasattr(libraries, "GOMP_parallel"):
        return
    started = threading.Event()

    def hold_idle_team() -> None:
        size = len(os.sched_getaffinity(0)) + 1
        libraries.GOMP_parallel(libraries.free, None, size, 0)  # `free(NULL)` does nothing
        started.set()
        threading.Event().wait()  # a team ends with the thread that started it

    threading.Thread(target=hold_idle_team, name="idle OpenMP team", daemon=True).start()
    started.wait()
