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
import signal
import sys
import threading
from pathlib import Path
from types import ModuleType

# At the top level, because SGLang's child processes import this file again. SGLang 1.0.1 imports
# torchvision, whose compiled operators do not load beside a CPU build of torch.
if os.environ.get("SGLANG_USE_CPU_ENGINE"):
    sys.modules["torchvision._meta_registrations"] = ModuleType("torchvision._meta_registrations")
    if __name__ in ("__main__", "__mp_main__"):  # the trainer imports this file too, for `shared_files`
        importlib.import_module("sglang_patches").install()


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
