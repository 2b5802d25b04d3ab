"""An SGLang server that loads a model's own files, as a user would start one."""

import os
from contextlib import contextmanager

import torch

from megarl.config.engine import EngineConfig
from megarl.engines.sglang.launch import Site, find_python, server_arguments, server_environment
from megarl.engines.sglang.model import ServedModel
from megarl.engines.sglang.ports import reserve_port
from megarl.engines.sglang.server import Server
from megarl.models.pretrained import Pretrained
from tests.support.running import FORKED_SGLANG

KEY = "its-key"


@contextmanager
def stock_server(model, folder, *more_arguments):
    """Yields the server and its port."""
    with reserve_port() as port, reserve_port() as rendezvous_port:
        config, site = EngineConfig(max_context=250), Site(torch.device("cpu"), port, rendezvous_port)
        described = Pretrained(str(model)).architecture
        served = ServedModel(
            model,
            "float32",
            is_recurrent=bool(described.recurrent_blocks),
            cpu_attention=described.sglang.cpu_attention,
        )
        arguments = [*server_arguments(served, config, site, KEY), *more_arguments]
        arguments.remove("--skip-tokenizer-init")
        arguments.remove("--load-format=dummy")
        server, python = Server(port, KEY, folder / "log", 300), find_python(config)
        try:
            server.start(
                python, arguments, server_environment(os.environ | FORKED_SGLANG, python, "float32", 1, site)
            )
            server.wait_until_healthy()
            yield server, port
        finally:
            server.stop()
