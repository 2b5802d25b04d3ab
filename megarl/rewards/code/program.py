"""The program's process. It is never sent the tests, or an expected output."""

import atexit
import gc
import os
import sys
import threading
import traceback
import types
from contextlib import suppress
from typing import NoReturn

from megarl.processes.sandbox import Channel
from megarl.rewards.code.calls import Peer, PeerEnded


def run_as_script(channel: Channel) -> NoReturn:
    """As `python program.py` would, with its threads and what it does at exit."""
    _open_streams()
    module, status = _module("__main__"), 0
    try:
        exec(compile(channel.receive(), "program", "exec"), vars(module))
    except SystemExit as exiting:
        status = 1 if exiting.code else 0
    except BaseException:
        traceback.print_exc()
        status = 1
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    vars(module).clear()  # which flushes the files that it has left open
    gc.collect()
    for stream in (sys.stdout, sys.__stdout__, sys.stderr):
        with suppress(Exception):
            stream.flush()  # type: ignore[union-attr]
    os._exit(status)


def serve_as_module(channel: Channel, tests: int) -> None:
    """Its own `if __name__ == "__main__"` does not run."""
    _open_streams()
    module, peer = _module("solution"), Peer(tests, guards_objects=False)
    for source in channel.receive():
        exec(compile(source, "program", "exec"), vars(module))
    sys.stdout.flush()
    with suppress(PeerEnded):
        peer.send_value([module, list(vars(module))])
        peer.serve()


def _open_streams() -> None:
    """The fork server's are of other files, and may be buffered by the line."""
    atexit._clear()
    sys.stdin, sys.stdout = (open(n, mode, closefd=False) for n, mode in ((0, "r"), (1, "w")))  # noqa: SIM115
    sys.__stdin__, sys.__stdout__ = sys.stdin, sys.stdout  # type: ignore[misc, assignment]
    sys.argv = ["program"]


def _module(name: str) -> types.ModuleType:
    sys.modules[name] = types.ModuleType(name)
    return sys.modules[name]
