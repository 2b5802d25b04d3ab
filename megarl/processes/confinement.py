"""Irreversibly drops a forked process's privileges, without needing root or namespaces.

libseccomp allows the system calls that computation needs, and denies all others. Landlock allows reading the
libraries and writing in the scratch folder. Where the kernel lacks Landlock, no file can be written at all.
"""

import ctypes
import errno
import fcntl
import os
import resource
import site
import struct
import sys
import tempfile
import termios
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import psutil

from megarl.errors import UserError
from megarl.processes import scratch

_LIBC = ctypes.CDLL(None, use_errno=True)
_PR_SET_NO_NEW_PRIVS = 38
_CLONE_THREAD = 0x10000
_MAX_OPEN_FILES = 256

_COMPUTE_SYSCALLS = """
    brk mmap mremap munmap mprotect madvise mbind membarrier futex sched_yield sched_getaffinity getcpu
    set_robust_list set_tid_address rseq exit exit_group restart_syscall getrandom uname sysinfo
    times getrusage getpid getppid gettid getuid geteuid getgid getegid getrlimit
    clock_gettime clock_getres gettimeofday time nanosleep clock_nanosleep alarm setitimer getitimer pause
    rt_sigaction rt_sigprocmask rt_sigreturn sigaltstack
    read readv pread64 write writev pwrite64 lseek close dup dup2 dup3 fsync fdatasync ftruncate
    stat lstat fstat newfstatat statx access faccessat faccessat2 readlink readlinkat getdents64 getcwd chdir
    pipe pipe2 poll ppoll select pselect6 epoll_create1 epoll_ctl epoll_wait epoll_pwait
    recvfrom getsockname getsockopt
"""
_FOLDER_SYSCALLS = "mkdir mkdirat rmdir unlink unlinkat rename renameat renameat2"  # Landlock limits where
# Other commands could signal a process, take a lease, or set a file's flags. SQLite needs locks to read.
_FCNTLS = ("F_DUPFD", "F_DUPFD_CLOEXEC", "F_GETFD", "F_SETFD", "F_GETFL", "F_SETFL", "F_GETLK", "F_SETLK")
_IOCTLS = ("TCGETS", "FIONBIO", "FIONREAD", "FIOCLEX", "FIONCLEX")

_LANDLOCK_CREATE, _LANDLOCK_ADD, _LANDLOCK_RESTRICT = 444, 445, 446
_WRITE_FILE, _READ_FILE, _READ_FOLDER, _ALL_ACCESS = 1 << 1, 1 << 2, 1 << 3, (1 << 13) - 1


@dataclass(frozen=True)
class ResourceLimits:
    """What one sandboxed process may use."""

    memory_bytes: int = 1 << 30  # of address space, beyond what the imports have taken
    file_bytes: int = 1 << 20  # of its output, and of any file
    readable: tuple[str, ...] = ()  # folders that it may read, in addition to the libraries
    uses_landlock: bool = True  # where the kernel has it


def has_landlock() -> bool:
    return bool(_LIBC.syscall(_LANDLOCK_CREATE, None, ctypes.c_size_t(0), 1) >= 1)


class Confinement:
    """The sandbox's rules. The fork server builds them once after its imports; each child applies them."""

    def __init__(self) -> None:
        try:
            import pyseccomp
        except RuntimeError as error:
            raise UserError(
                "a model's text is evaluated only in a sandbox, which needs libseccomp. "
                "Install libseccomp2 (Debian, Ubuntu) or libseccomp (RHEL)"
            ) from error
        self._filters = {may_write: _system_call_filter(pyseccomp, may_write) for may_write in (False, True)}
        self._libraries = sorted(filter(os.path.exists, set(_library_folders())))

    def apply(self, limits: ResourceLimits) -> None:
        folder = scratch.create()
        os.chdir(folder)
        os.environ.update(HOME=folder, TMPDIR=folder)
        tempfile.tempdir = folder
        sys.dont_write_bytecode = True
        sizes = {
            resource.RLIMIT_AS: psutil.Process().memory_info().vms + limits.memory_bytes,
            resource.RLIMIT_FSIZE: limits.file_bytes,
            resource.RLIMIT_NOFILE: _MAX_OPEN_FILES,
            resource.RLIMIT_CORE: 0,
        }
        for kind, size in sizes.items():
            with suppress(ValueError):  # the job's own limit is lower
                resource.setrlimit(kind, (size, size))
        _raise_on_error(_LIBC.prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0))), "prctl")
        may_write = limits.uses_landlock and has_landlock()
        if may_write:
            _confine_files([*self._libraries, *limits.readable], folder)
        version_3 = ctypes.create_string_buffer(struct.pack("Ii", 0x20080522, 0))
        # Drop all capabilities, or root could raise its limits again.
        _raise_on_error(_LIBC.capset(version_3, bytes(24)), "capset")
        self._filters[may_write].load()


def _system_call_filter(seccomp: Any, may_write: bool) -> Any:
    rules = seccomp.SyscallFilter(seccomp.ERRNO(errno.EPERM))

    def allow(name: str, *conditions: Any) -> None:
        rules.add_rule(seccomp.ALLOW, name, *conditions)

    def equals(argument: int, value: int, mask: int = 0xFFFFFFFF) -> Any:
        return seccomp.Arg(argument, seccomp.MASKED_EQ, mask, value)

    for name in (_COMPUTE_SYSCALLS + (_FOLDER_SYSCALLS if may_write else "")).split():
        with suppress(OSError):  # an older libseccomp lacks the name, so the call stays denied
            allow(name)
    for name, flags in (("open", 1), ("openat", 2)):
        # Before Linux 6.2, Landlock lets O_TRUNC empty a file that is not opened for writing.
        allow(name, equals(flags, os.O_RDONLY, os.O_ACCMODE | os.O_TRUNC | os.O_CREAT))
        for mode in (os.O_WRONLY, os.O_RDWR) if may_write else ():
            allow(name, equals(flags, mode, os.O_ACCMODE))
    for command in _FCNTLS:
        allow("fcntl", equals(1, getattr(fcntl, command)))
    for request in _IOCTLS:
        allow("ioctl", equals(1, getattr(termios, request)))
    allow("clone", equals(0, _CLONE_THREAD, _CLONE_THREAD))
    rules.add_rule(seccomp.ERRNO(errno.ENOSYS), "clone3")  # so that libc falls back to `clone`
    allow("prlimit64", equals(0, 0), seccomp.Arg(2, seccomp.EQ, 0))  # reading its own limits
    allow("prlimit64", equals(0, 0), equals(1, resource.RLIMIT_STACK))  # for deep recursion
    # asyncio needs a pair of sockets. Unlike datagram sockets, these cannot send to another address.
    allow("socketpair", equals(0, 1), equals(1, 1, 0xF))  # AF_UNIX, SOCK_STREAM
    allow("sendto", seccomp.Arg(4, seccomp.EQ, 0))
    return rules


def _library_folders() -> Iterator[str]:
    yield from (os.path.join(prefix, "lib") for prefix in (sys.prefix, sys.base_prefix))
    yield from (*site.getsitepackages(), os.path.dirname(os.__file__))
    yield from ("/usr/lib", "/usr/lib64", "/lib", "/lib64", "/usr/share/zoneinfo")
    for name, module in list(sys.modules.items()):  # packages elsewhere may import submodules lazily
        if "." not in name and (file := getattr(module, "__file__", None)) and file.endswith("__init__.py"):
            yield os.path.dirname(file)


def _confine_files(readable: list[str], folder: str) -> None:
    ruleset = _LIBC.syscall(_LANDLOCK_CREATE, struct.pack("Q", _ALL_ACCESS), ctypes.c_size_t(8), 0)
    _raise_on_error(ruleset, "Landlock")
    allowed = dict.fromkeys(readable, _READ_FILE | _READ_FOLDER)
    allowed |= {"/etc/ld.so.cache": _READ_FILE, "/dev/urandom": _READ_FILE}
    allowed |= {"/dev/null": _READ_FILE | _WRITE_FILE, folder: _ALL_ACCESS}
    for path in filter(os.path.exists, allowed):
        descriptor = os.open(path, os.O_PATH)
        rule = struct.pack("=Qi", allowed[path], descriptor)
        _raise_on_error(_LIBC.syscall(_LANDLOCK_ADD, ruleset, 1, rule, 0), f"Landlock on {path}")
        os.close(descriptor)
    _raise_on_error(_LIBC.syscall(_LANDLOCK_RESTRICT, ruleset, 0), "Landlock")
    os.close(ruleset)


def _raise_on_error(result: int, what: str) -> None:
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{what}: {os.strerror(ctypes.get_errno())}")
