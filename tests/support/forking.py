"""Starts ranks as torchrun would, but forked from a process that has done the imports, which take 10 s."""

import gc
import multiprocessing
import os
import runpy
import sys
import tempfile
import time
from multiprocessing.connection import wait
from pathlib import Path
from subprocess import CompletedProcess

import torch.distributed as dist

from tests.support.running import ROOT

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        "megarl.trainer.rollouts",
        "megarl.trainer.resuming",
        "torch._dynamo",
        "transformers.models.auto.tokenization_auto",
        "transformers.models.llama.modeling_llama",
    ]
)


def run_ranks(ranks, module, *arguments, status=0, env=None, seconds=600):
    """Runs `python -m module` on each. When one fails, the others are ended."""
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    shared = (env or os.environ) | {
        "WORLD_SIZE": str(ranks),
        "LOCAL_WORLD_SIZE": str(ranks),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(store.port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
    }
    command = [module, *map(str, arguments)]
    with tempfile.TemporaryDirectory() as folder:
        environments = [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(ranks)]
        processes = [_CONTEXT.Process(target=_rank, args=(command, each, folder)) for each in environments]
        for process in processes:
            process.start()
        found = _first_failure(processes, time.monotonic() + seconds)
        output, errors = (Path(folder, name).read_text() for name in ("stdout", "stderr"))
    assert found == status, output[-3000:] + errors[-9000:]
    return CompletedProcess(command, found, output, errors)


def _first_failure(processes, deadline):
    try:
        running = {process.sentinel: process for process in processes}
        while running:
            ended = wait(list(running), deadline - time.monotonic())
            if not ended:
                return "timeout"
            process = running.pop(ended[0])
            process.join()
            if process.exitcode:
                return process.exitcode
        return 0
    finally:
        for process in processes:
            process.kill()
            process.join()


def _rank(command, environment, folder):
    gc.freeze()  # else a collection would copy all of the parent's pages
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(ROOT)
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        os.dup2(os.open(Path(folder, name), os.O_WRONLY | os.O_APPEND | os.O_CREAT), descriptor)
    sys.argv = command
    runpy.run_module(command[0], run_name="__main__")
