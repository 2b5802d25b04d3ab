"""Starts ranks as torchrun would, but forked from a process that has done the imports, which take 10 s."""

import gc
import json
import multiprocessing
import os
import runpy
import sys
import tempfile
import time
from contextlib import contextmanager
from multiprocessing.connection import wait
from pathlib import Path
from subprocess import CompletedProcess

import torch.distributed as dist

from tests.support.running import ROOT

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        "megarl.trainer.run",
        "megarl.trainer.roles",
        "megarl.trainer.launch",
        "torch._dynamo",
        "transformers.models.auto.tokenization_auto",
        "transformers.models.llama.modeling_llama",
        # pyarrow and Megatron import these on first use. A module that a stack lacks is skipped.
        "pandas",
        "pyarrow.dataset",
        "megatron.core.models.gpt.experimental_attention_variant_module_specs",
        "megatron.core.models.mimo",
    ]
)


class Ranks:
    def __init__(self, processes, folder):
        self.processes, self.folder = processes, folder

    def read(self, stream):
        return Path(self.folder, stream).read_text()

    @property
    def output(self):
        return self.read("stdout") + self.read("stderr")

    def wait(self, seconds):
        """Returns the status of the first rank that fails, 0 once all have ended, or "timeout"."""
        deadline = time.monotonic() + seconds
        running = {process.sentinel: process for process in self.processes}
        while running:
            ended = wait(list(running), deadline - time.monotonic())
            if not ended:
                return "timeout"
            process = running.pop(ended[0])
            process.join()
            if process.exitcode:
                return process.exitcode
        return 0


@contextmanager
def forked_ranks(ranks, module, *arguments, env=None):
    """Runs `python -m module` on each. Those that outlast the block are killed."""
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
        for name in ("stdout", "stderr"):
            Path(folder, name).touch()
        environments = [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(ranks)]
        processes = [_CONTEXT.Process(target=_rank, args=(command, each, folder)) for each in environments]
        for process in processes:
            process.start()
        try:
            yield Ranks(processes, folder)
        finally:
            for process in processes:
                process.kill()
                process.join()


def run_ranks(ranks, module, *arguments, status=0, env=None, seconds=600):
    """When one fails, the others are ended."""
    with forked_ranks(ranks, module, *arguments, env=env) as job:
        found = job.wait(seconds)
        output, errors = job.read("stdout"), job.read("stderr")
    assert found == status, output[-3000:] + errors[-9000:]
    return CompletedProcess([module, *arguments], found, output, errors)


def run_scenarios(ranks, folder, described):
    """Runs `tests.support.scenarios` on the arguments in `described`. Returns the failure's text, if any."""
    folder.mkdir()
    (folder / "scenarios.json").write_text(json.dumps(described))
    try:
        run_ranks(ranks, "tests.support.scenarios", folder)
    except AssertionError as failure:
        return str(failure)


def _rank(command, environment, folder):
    gc.freeze()  # else a collection would copy all of the parent's pages
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(ROOT)
    tempfile.tempdir = None  # so that it reads TMPDIR again
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        os.dup2(os.open(Path(folder, name), os.O_WRONLY | os.O_APPEND | os.O_CREAT), descriptor)
    sys.argv = command
    runpy.run_module(command[0], run_name="__main__")
