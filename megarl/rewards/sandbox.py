"""A script that gives up its rights and then runs a program with its tests. It imports nothing of megarl.

It needs no privileges and no namespaces, which containers usually lack: only seccomp and Landlock.
"""

import ctypes
import errno
import importlib
import inspect
import json
import os
import platform
import resource
import signal
import site
import struct
import sys
import types
from typing import Any

_LIBC = ctypes.CDLL(None, use_errno=True)
_PR_SET_PDEATHSIG, _PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS = 1, 22, 38

# Each system call's number on x86_64 and on aarch64, where it exists.
_MACHINES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}  # the column, and seccomp's name
_CLONE, _CLONE3, _PRLIMIT = (56, 220), (435, 435), (302, 261)
_REFUSED = {
    "socket": (41, 198),
    "io_uring_setup": (425, 425),
    "fork": (57, None),
    "vfork": (58, None),
    "execve": (59, 221),
    "execveat": (322, 281),
    "setsid": (112, 157),
    "setpgid": (109, 154),
    "prctl": (157, 167),
    "kill": (62, 129),
    "tkill": (200, 130),
    "tgkill": (234, 131),
    "rt_sigqueueinfo": (129, 138),
    "rt_tgsigqueueinfo": (297, 240),
    "pidfd_open": (434, 434),
    "pidfd_send_signal": (424, 424),
    "ptrace": (101, 117),
    "process_vm_readv": (310, 270),
    "process_vm_writev": (311, 271),
    "shmget": (29, 194),
    "chmod": (90, None),
    "fchmodat": (268, 53),
    "fchmodat2": (452, 452),
    "truncate": (76, 45),
}
_CLONE_THREAD = 0x10000
_LOAD, _IF_EQUAL, _IF_AT_LEAST, _IF_BITS, _RETURN = 0x20, 0x15, 0x35, 0x45, 0x06  # BPF's instructions
_NUMBER, _ARCHITECTURE, _FIRST_ARGUMENT = 0, 4, 16  # offsets in `seccomp_data`
_ALLOW, _FAIL_WITH = 0x7FFF0000, 0x50000

_LANDLOCK_CREATE, _LANDLOCK_ADD, _LANDLOCK_RESTRICT = 444, 445, 446
_WRITE_FILE, _READ_FILE, _READ_FOLDER, _ALL_ACCESS = 1 << 1, 1 << 2, 1 << 3, (1 << 13) - 1


def _checked(result: int, what: str) -> int:
    if result < 0:
        sys.exit(f"{what}: {os.strerror(ctypes.get_errno())}")
    return result


def _prctl(option: int, *arguments: int) -> None:
    padded = [*arguments, 0, 0, 0][:4]
    _checked(_LIBC.prctl(option, *map(ctypes.c_ulong, padded)), f"prctl {option}")


def _drop_capabilities() -> None:
    """Else root could raise its limits again."""
    version_3 = ctypes.create_string_buffer(struct.pack("Ii", 0x20080522, 0))
    _checked(_LIBC.capset(version_3, bytes(24)), "capset")


def _confine_files() -> None:
    """Python and the system's libraries can be read, and the working folder written. Nothing else opens."""
    advice = (
        "Landlock (Linux 5.13) is missing; reward.args.confine_files=false lets programs reach your files"
    )
    rules = _checked(
        _LIBC.syscall(_LANDLOCK_CREATE, struct.pack("Q", _ALL_ACCESS), ctypes.c_size_t(8), 0), advice
    )
    libraries = [os.path.join(prefix, "lib") for prefix in (sys.prefix, sys.base_prefix)]
    libraries += [
        *site.getsitepackages(),
        os.path.dirname(os.__file__),
        "/usr/lib",
        "/usr/lib64",
        "/lib",
        "/lib64",
    ]
    allowed = dict.fromkeys(libraries, _READ_FILE | _READ_FOLDER)
    allowed |= {"/etc/ld.so.cache": _READ_FILE, "/dev/urandom": _READ_FILE}
    allowed |= {"/dev/null": _READ_FILE | _WRITE_FILE, ".": _ALL_ACCESS}
    if os.path.exists("/dev/stdin"):
        allowed["/dev/stdin"] = _READ_FILE
    for path in filter(os.path.exists, allowed):
        rule = struct.pack("=Qi", allowed[path], os.open(path, os.O_PATH))
        _checked(_LIBC.syscall(_LANDLOCK_ADD, rules, 1, rule, 0), f"Landlock on {path}")
    _checked(_LIBC.syscall(_LANDLOCK_RESTRICT, rules, 0), "Landlock")


def _filter_system_calls() -> None:
    """No sockets, no new processes, and no reaching into others. Threads are allowed."""
    if platform.machine() not in _MACHINES:
        sys.exit(f"it supports {' and '.join(_MACHINES)}, not {platform.machine()}")
    column, architecture = _MACHINES[platform.machine()]
    allow, refuse = (_RETURN, 0, 0, _ALLOW), (_RETURN, 0, 0, _FAIL_WITH | errno.EPERM)
    argument = (_LOAD, 0, 0, _FIRST_ARGUMENT)
    # An instruction is its kind, how many to skip if true, how many if false, and its operand.
    program = [(_LOAD, 0, 0, _ARCHITECTURE), (_IF_EQUAL, 1, 0, architecture), refuse, (_LOAD, 0, 0, _NUMBER)]
    program += [(_IF_AT_LEAST, 0, 1, 0x40000000), refuse]  # x32's second set of numbers
    for numbers in _REFUSED.values():
        if (number := numbers[column]) is not None:
            program += [(_IF_EQUAL, 0, 1, number), refuse]
    program += [
        (_IF_EQUAL, 0, 1, _CLONE3[column]),
        (_RETURN, 0, 0, _FAIL_WITH | errno.ENOSYS),
    ]  # libc falls back
    program += [(_IF_EQUAL, 0, 4, _CLONE[column]), argument, (_IF_BITS, 0, 1, _CLONE_THREAD), allow, refuse]
    program += [(_IF_EQUAL, 0, 4, _PRLIMIT[column]), argument, (_IF_EQUAL, 0, 1, 0), allow, refuse, allow]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in program))
    header = ctypes.create_string_buffer(struct.pack("HP", len(program), ctypes.addressof(code)))
    _prctl(_PR_SET_SECCOMP, 2, ctypes.addressof(header))


def _run_tests(source: str, entry_point: str | None, names: dict[str, Any]) -> None:
    """Its statements, then HumanEval's `check`, and the functions and classes that pytest would collect."""
    before = dict(names)
    names["__name__"] = "__main__"
    if "unittest" in source:
        vars(importlib.import_module("unittest"))["main"] = lambda *args, **kwargs: None  # it would exit
    exec(compile(source, "tests", "exec"), names)
    defined = {name: value for name, value in names.items() if before.get(name) is not value}
    if entry_point and "check" in defined:
        defined["check"](names[entry_point])
    unittest = sys.modules.get("unittest")
    for name, value in defined.items():
        if getattr(value, "__module__", None) != "__main__":  # imported
            continue
        if unittest and inspect.isclass(value) and issubclass(value, unittest.TestCase):
            unittest.defaultTestLoader.loadTestsFromTestCase(value).debug()
        elif inspect.isclass(value) and name.startswith("Test"):
            for method in filter(lambda each: each.startswith("test"), dir(value)):
                _call(getattr(value(), method))
        elif inspect.isfunction(value) and name.startswith("test"):
            _call(value)


def _call(test: Any) -> None:
    """One that needs arguments is a helper, which the tests' own statements have called."""
    if all(each.default is not each.empty for each in inspect.signature(test).parameters.values()):
        result = test()
        if inspect.iscoroutine(result):
            importlib.import_module("asyncio").run(result)


def main() -> None:
    with open("job.json") as file:
        job = json.load(file)
    os.remove("job.json")
    result = os.open(sys.argv.pop(), os.O_WRONLY | os.O_CREAT)
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    _prctl(_PR_SET_NO_NEW_PRIVS, 1)
    if job["files"]:
        _confine_files()
    limits = {
        resource.RLIMIT_AS: job["memory"],
        resource.RLIMIT_FSIZE: job["output"],
        resource.RLIMIT_CORE: 0,
    }
    for kind, limit in limits.items():
        resource.setrlimit(kind, (limit, limit))
    _drop_capabilities()
    _filter_system_calls()
    os.write(result, b"started ")

    # With tests, the program is a module, so that its own `if __name__ == "__main__"` does not run.
    module = types.ModuleType("solution" if job["tests"] else "__main__")
    sys.modules[module.__name__] = module
    exec(compile(job["program"], "program", "exec"), vars(module))
    _run_tests(job["tests"], job["entry_point"], vars(module))
    os.write(result, job["proof"].encode())


if __name__ == "__main__":
    main()
