"""Faults that a real server will not produce on request, injected by a stand-in on loopback."""

import asyncio
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch

import megarl
from megarl.concurrency import run_to_end
from megarl.config.engine import EngineLayout
from megarl.config.model import ModelConfig
from megarl.config.train import TrainConfig
from megarl.engines.protocol import EngineLost
from megarl.engines.sglang.launch import Site, server_environment
from megarl.engines.sglang.proof import prove_sync, verify_sync
from megarl.engines.sglang.server import Server
from megarl.engines.sglang.weights import WeightSender
from megarl.errors import RunError
from megarl.models.pretrained import Pretrained


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, reply = self.server.replies.get(self.path.partition("?")[0], (200, {}))
        if "delay" in reply:
            time.sleep(reply["delay"])
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    do_GET = do_POST


@pytest.fixture
def stand_in(models, mesh, replicas, tmp_path):
    source = Pretrained(str(models["llama"]))
    weights = megarl.Actor(source, ModelConfig(dtype="float32", layers="local"), TrainConfig(), mesh).weights(
        1
    )
    (tmp_path / "log").write_text("its last words\n")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
        sender = WeightSender(
            source, EngineLayout(), Server(http.server_port, "key", tmp_path / "log", 1), replicas
        )
        yield http, sender, weights
        sender.server.stop()
        http.shutdown()


@pytest.mark.parametrize(
    ("path", "reply", "message"),
    [
        ("/flush_cache", (400, {"message": "busy"}), "(?s)refused /flush_cache.*busy.*its last words"),
        ("/update_weights_from_tensor", (400, {}), "refused /update_weights_from_tensor"),
        ("/model_info", (200, {"weight_version": "6"}), "serves weight version 6 after being sent 7"),
    ],
)
def test_a_sync_that_may_not_have_taken_stops_the_run(stand_in, path, reply, message):
    http, sender, weights = stand_in
    http.replies = {"/model_info": (200, {"weight_version": "7"})}
    sender.send(weights, 7, sender.targets.of_sync())
    http.replies[path] = reply
    with pytest.raises(RunError, match=message):
        sender.send(weights, 7, sender.targets.of_sync())


@pytest.mark.parametrize(
    ("reply", "message"),
    [((200, {"delay": 1.5}), "did not answer /begin_weight_update"), ((500, {}), "status 500")],
)
def test_a_server_that_is_lost_in_a_sync_is_passed_by_and_never_asked_to_generate(stand_in, reply, message):
    http, sender, weights = stand_in
    http.replies = {"/begin_weight_update": reply}
    sender.send(weights, 7, sender.targets.of_sync())
    with pytest.raises(EngineLost, match=message):
        run_to_end(sender.server.generate({}, 10))


def test_a_slow_reply_is_waited_for_while_the_server_is_healthy(stand_in):
    http, sender, _ = stand_in
    http.replies = {"/generate": (200, {"delay": 0.8})}
    assert run_to_end(sender.server.generate({}, 0.2)) == {"delay": 0.8} and not sender.server.lost


def test_a_checksum_that_differs_stops_the_run(stand_in):
    http, sender, weights = stand_in
    http.replies = {
        "/weights_checker": (200, {"ranks": [{"checksums": {}, "parallelism_info": [{"tp_rank": 0}]}]})
    }
    with pytest.raises(RunError, match=r"model\.embed_tokens\.weight differs"):
        verify_sync(sender, weights, 7)


def test_a_server_that_quantises_other_layers_than_we_do_stops_the_run(stand_in):
    http, sender, weights = stand_in
    held = {"model.layers.0.mlp.down_proj.weight_scale_inv": ""}
    rank = {"checksums": held, "parallelism_info": [{"tp_rank": 0}]}
    http.replies = {"/weights_checker": (200, {"ranks": [rank]})}
    with pytest.raises(RunError, match=r"SGLang quantises model\.layers\.0\.mlp\.down_proj\.weight, unlike"):
        prove_sync(sender, weights)


def test_the_server_inherits_nothing_of_torchrun_or_megatron():
    ours = dict.fromkeys(
        ["RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_PORT", "TORCHELASTIC_USE_AGENT_STORE"], "1"
    )
    ours |= {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}
    kept = {"CUDA_VISIBLE_DEVICES": "4,5", "NCCL_CUMEM_ENABLE": "0"}
    environment = server_environment(
        ours | kept, "/env/bin/python", "bfloat16", 1, Site(torch.device("cuda", 1), 1, 2)
    )
    assert not ours.keys() & environment.keys()
    assert kept.items() <= environment.items() and environment["SGLANG_HOST_IP"] == "127.0.0.1"
    assert environment["PATH"].startswith("/env/bin:") and environment["no_proxy"] == "127.0.0.1"


def test_a_server_that_answers_only_interruptions_has_stalled(stand_in, tmp_path):
    http, *_ = stand_in
    http.replies = {"/generate": (200, {"delay": 30}), "/health": (503, {})}
    server = Server(http.server_port, "key", tmp_path / "log", 60)

    async def generate_and_interrupt():
        request = asyncio.ensure_future(server.generate({}, stall_timeout=0.3))
        while not (request.done() or server.lost):
            await server.request("/abort_request", {})
            await asyncio.sleep(0.02)
        await request

    with pytest.raises(EngineLost, match="has stalled"):
        run_to_end(generate_and_interrupt())
