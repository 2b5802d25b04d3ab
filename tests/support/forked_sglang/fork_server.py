"""For SGLang's interpreter: imports SGLang once for a test session, and forks real servers from that.

The process that megarl starts stands in for its server. It passes its standard streams and environment to
the fork server, and lives as long as any process of the forked server. Killing it kills those too.
"""

import contextlib
import fcntl
import gc
import importlib
import json
import multiprocessing
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

_INHERITED = set(os.environ)
_IMPORTS = [
    "sglang.launch_server",
    "sglang.srt.entrypoints.http_server",
    "sglang.srt.managers.scheduler",
    "sglang.srt.managers.tp_worker",
    "sglang.srt.models.registry",
]


def stand_in_for_server():
    """Returns the exit status. The session's first call starts the fork server."""
    folder = Path(os.environ["MEGARL_TEST_FORK_SERVER"])
    with socket.socket(socket.AF_UNIX) as connection:
        with (folder / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if connection.connect_ex(str(folder / "socket")):
                _start(folder, launcher=sys.orig_argv[-1])
                connection.connect(str(folder / "socket"))
        socket.send_fds(connection, [json.dumps([os.getcwd(), dict(os.environ)]).encode() + b"\n"], [0, 1, 2])
        with contextlib.suppress(ConnectionResetError):
            connection.recv(1)
    return 1  # a server never ends well by itself


def _start(folder, launcher):
    (folder / "socket").unlink(missing_ok=True)
    # It outlives the test that started it, so it must not count among that test's processes.
    environment = {name: value for name, value in os.environ.items() if name != "MEGARL_TEST_JOB"}
    with socket.socket(socket.AF_UNIX) as listener, (folder / "log").open("a") as log:
        listener.bind(str(folder / "socket"))
        listener.listen(64)
        subprocess.run(
            [sys.executable, "-P", "-u", __file__, launcher, str(listener.fileno())],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=environment,
            pass_fds=[listener.fileno()],
            start_new_session=True,
            check=True,
        )


def _serve(launcher, listener):
    """Until the test session ends."""
    session = os.pidfd_open(int(os.environ["MEGARL_TEST_SESSION"]))
    main = runpy.run_path(launcher, run_name="__mp_main__")["main"]
    multiprocessing.set_start_method("fork")  # also for SGLang's own children
    multiprocessing.set_start_method = lambda method, force: None
    for name in _IMPORTS:
        importlib.import_module(name)
    processors = importlib.import_module("sglang.srt.managers.multimodal_processor")
    processors.import_processors("sglang.srt.multimodal.processors")
    gc.freeze()  # else a collection would copy all of the parent's pages
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while session not in select.select([session, listener], [], [])[0]:
        with listener.accept()[0] as connection:
            if os.fork() == 0:
                listener.close()
                try:
                    _become_server(connection, main)
                finally:
                    os._exit(1)


def _become_server(connection, main):
    os.setsid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    message, streams, *_ = socket.recv_fds(connection, 1 << 16, 3)
    while not message.endswith(b"\n"):
        message += connection.recv(1 << 16)
    folder, environment = json.loads(message)
    os.chdir(folder)
    for name in _INHERITED - environment.keys():  # meant for the session's first server
        os.environ.pop(name, None)
    os.environ.update(environment)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
    if os.fork() == 0:
        connection.recv(1)  # returns when the stand-in is killed
        time.sleep(1)  # in which a server that is not frozen removes its shared memory
        os.killpg(0, signal.SIGKILL)
    main()


if __name__ == "__main__" and os.fork() == 0:
    _serve(sys.argv[1], socket.socket(fileno=int(sys.argv[2])))
