"""torch 2.13 has no caching allocator for the CPU, and glibc returns large blocks to the kernel at once.

Each pass would then fault all its activations in again, page by page.
"""

import ctypes
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # malloc.h
_USER_SETTINGS = ("MALLOC_MMAP_", "MALLOC_TRIM_", "GLIBC_TUNABLES")


def keep_freed_memory() -> None:
    """Makes glibc keep freed memory for the rest of the process, unless the user has tuned glibc."""
    if platform.libc_ver()[0] == "glibc" and not any(name.startswith(_USER_SETTINGS) for name in os.environ):
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)
