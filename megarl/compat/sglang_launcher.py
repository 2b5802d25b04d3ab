"""Runs an SGLang server for as long as the process that started it keeps our standard input open.

This is a script for SGLang's interpreter, in which megarl need not be installed. Its first line
of input is JSON with the server's `arguments`, which hold keys that `ps` should not show, and
the `authkey` under which the trainer's processes hand over shared memory.
"""

import contextlib
import importlib
import json
import multiprocessing
import os
import runpy
import signal
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

Patch = Callable[[Any], None]


class _Patcher(MetaPathFinder):
    """Applies each patch right after its module is imported, before other modules copy names from it."""

    def __init__(self, *tables: Mapping[str, Patch]) -> None:
        self._tables = tables

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        patches = [table[name] for table in self._tables if name in table]
        spec = PathFinder.find_spec(name, path) if patches else None

        class PatchingLoader(SourceFileLoader):
            def exec_module(self, module: ModuleType) -> None:
                super().exec_module(module)
                for patch in patches:
                    patch(module)

        if spec and spec.origin:
            spec.loader = PatchingLoader(name, spec.origin)
        return spec


def _prepare_imports() -> None:
    files = (Path(__file__).with_name(name) for name in ("sglang_corrections.py", "sglang_grammars.py"))
    tables = [runpy.run_path(str(file))["PATCHES"] for file in files]
    if os.environ.get("SGLANG_USE_CPU_ENGINE"):
        # SGLang 1.0.1 imports torchvision, whose compiled operators do not load beside a CPU build of torch.
        sys.modules["torchvision._meta_registrations"] = ModuleType("torchvision._meta_registrations")
        tables.append(importlib.import_module("sglang_patches").PATCHES)
    sys.meta_path.insert(0, _Patcher(*tables))


# SGLang's child processes import this file again, under the second name. The trainer needs no patches.
if __name__ in ("__main__", "__mp_main__"):
    _prepare_imports()


def shared_files(pids: list[int]) -> list[Path]:
    """The files of SGLang 1.0.1 in /dev/shm that these processes have mapped. It never unlinks them."""
    inodes = set()
    for pid in pids:
        with contextlib.suppress(OSError):
            mappings = Path(f"/proc/{pid}/maps").read_text().splitlines()
            inodes |= {int(line.split()[4]) for line in mappings if " /dev/shm/" in line}
    candidates = [entry for entry in os.scandir("/dev/shm") if entry.name.startswith(("sgl", "sem.mp-"))]
    return [Path(entry) for entry in candidates if entry.inode() in inodes]


def clean_up_and_exit() -> None:
    """Deletes the server's shared memory and kills its process group, which holds nothing else."""
    try:
        import psutil

        children = psutil.Process().children(recursive=True)
        for path in shared_files([os.getpid(), *(child.pid for child in children)]):
            path.unlink(missing_ok=True)
    finally:
        os.killpg(0, signal.SIGKILL)


def watch_parent() -> None:
    try:
        os.read(0, 1)
    finally:
        clean_up_and_exit()


def main() -> None:
    settings = json.loads(sys.stdin.readline())
    multiprocessing.current_process().authkey = bytes.fromhex(settings["authkey"])
    threading.Thread(target=watch_parent, daemon=True).start()
    try:
        from sglang.launch_server import prepare_server_args, run_server

        run_server(prepare_server_args(settings["arguments"]))
    except Exception:
        sys.excepthook(*sys.exc_info())
    finally:
        clean_up_and_exit()


if __name__ == "__main__":
    main()
