"""Runs an SGLang server for as long as the process that started it keeps our standard input open.

This is a script for SGLang's interpreter, in which megarl need not be installed. Its first line
of input is JSON with the server's `arguments`, which hold keys that `ps` should not show, and
the `authkey` under which the trainer's processes hand over shared memory.
"""

import contextlib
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


def leave_nothing() -> None:
    """Ends the whole process group, which the trainer made for this server alone."""
    import psutil

    children = psutil.Process().children(recursive=True)
    for child in children:
        with contextlib.suppress(psutil.Error):
            child.kill()
    # SGLang 1.0.1 never unlinks the queue between its TP ranks.
    for pid in (os.getpid(), *(child.pid for child in children)):
        for path in Path("/dev/shm").glob(f"sgl_shm_*_{pid}_*"):
            path.unlink(missing_ok=True)
    os.killpg(0, signal.SIGKILL)


def watch_parent() -> None:
    try:
        os.read(0, 1)
    finally:
        leave_nothing()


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
        leave_nothing()


if __name__ == "__main__":
    main()
