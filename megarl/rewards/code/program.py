"""The sandboxed process that runs the model's program. It is never sent the tests or an expected output."""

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
    """Runs the program as `python program.py` would, including its threads and exit handlers."""
    module, status = _set_up("__main__"), 0
    try:
        exec(compile(channel.receive(), "program", "exec"), vars(module))
    except SystemExit as exiting:
        status = 1 if exiting.code else 0
    except BaseException:
        traceback.print_exc()
        status = 1
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    vars(module).clear()  # flushes the files that the program left open
    gc.collect()
    for stream in (sys.stdout, sys.__stdout__, sys.stderr):
        with suppress(Exception):
            stream.flush()  # type: ignore[union-attr]
    os._exit(status)


def serve_as_module(channel: Channel, tests: int) -> None:
    """Imports the program as `solution`, which skips its `__main__` block, and serves the tests' calls."""
    module, peer = _set_up("solution"), Peer(tests, guards_objects=False)
    for source in channel.receive():
        exec(compile(source, "program", "exec"), vars(module))
    sys.stdout.flush()
    with suppress(PeerEnded):
        peer.send_value([module, list(vars(module))])
        peer.receive_value()  # the tests send none, so this serves their calls until they exit


def _set_up(name: str) -> types.ModuleType:
    """Makes the interpreter look newly started, and returns the program's empty module."""
    atexit._clear()
    # The inherited stdin and stdout belong to other files, and may be line-buffered.
    sys.stdin, sys.stdout = (open(n, mode, closefd=False) for n, mode in ((0, "r"), (1, "w")))  # noqa: SIM115
    sys.__stdin__, sys.__stdout__ = sys.stdin, sys.stdout  # type: ignore[misc, assignment]
    sys.argv = ["program"]
    sys.modules[name] = types.ModuleType(name)
    return sys.modules[name]
