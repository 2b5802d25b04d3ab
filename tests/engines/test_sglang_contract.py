"""What we would say to SGLang, also on GPUs, put to its own parser, schemas and unpickler."""

import base64
import json
import os
import pickle
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.multiprocessing.reductions import rebuild_cuda_tensor

from megarl.concurrency import run_to_end
from megarl.config.rollout import RolloutConfig
from megarl.distributed.layout import Layout
from megarl.distributed.startup import open_mesh
from megarl.engines.protocol import Memory, Request, Sampling
from megarl.engines.sglang.capacity import MOST_RUNNING, Capacity
from megarl.engines.sglang.engine import SGLangEngine
from megarl.engines.sglang.launch import GpuShare, Site, find_python, server_arguments, server_environment
from megarl.engines.sglang.model import ServedModel
from megarl.engines.sglang.server import Server
from megarl.models.placement import checkpoint_placement
from megarl.models.pretrained import Pretrained
from megarl.resharding.transfer import ShardedWeights
from tests.support import oracle
from tests.support.running import ROOT, run

CONFIG = RolloutConfig(tp=4, ep=4, attention_dp=2, quantization="fp8", max_context=256)
SHARE = GpuShare(0.8, Capacity(100_000, MOST_RUNNING, 5 * MOST_RUNNING), capability=(10, 0))
CPU, GPU = torch.device("cpu"), torch.device("cuda", 4)
SITES = {
    "cpu": Site(CPU, 21000, 22000),
    "cuda": Site(GPU, 21000, 22000),
    "cpu, second node": Site(CPU, 21000, 22000, "127.0.0.2", "127.0.0.1", nodes=2, node=1),
    "cuda, first node": Site(GPU, 21000, 22000, "127.0.0.1", "127.0.0.1", nodes=2, node=0),
    "cuda, second node": Site(GPU, 21000, 22000, "127.0.0.2", "127.0.0.1", nodes=2, node=1),
}
MODEL = ServedModel(
    Path("model"), "bfloat16", returns_routes=True, is_recurrent=True, has_shared_experts=True
)
COMMANDS = {name: server_arguments(MODEL, CONFIG, at, "key", SHARE) for name, at in SITES.items()}
MISTAKES = [
    ("POST", "/release_memory", {}),
    ("POST", "/flush_cache?time_out=1", {}),
    ("POST", "/release_memory_occupation", {"tags": ["graphs"]}),
    ("POST", "/update_weights_from_tensor", {"load_format": "direct"}),
    ("POST", "/weights_checker", {"actions": "raw_checksum"}),
    ("POST", "/generate", {"input_ids": [1], "sampling_params": {"seed": 1}}),
    ("POST", "/generate", {"input_ids": [1], "sampling_params": {"sampling_seed": 2**63}}),
]
# All that torch names in the handle of a CUDA tensor. The rest is numbers and bytes.
CUDA_HANDLE = [
    rebuild_cuda_tensor,
    torch.Tensor,
    torch.Size([1]),
    torch.storage.TypedStorage,
    torch.bfloat16,
    torch.float32,
    torch.float8_e4m3fn,
]


class Listener(Server):
    """Notes each request. It has no checksums, so the proof of the sync takes the fallback route."""

    def __init__(self):
        super().__init__(0, "key", Path(os.devnull), 10)
        self.requests, self._version = [], None

    async def _exchange(self, path, body, seconds):
        self.requests.append(("GET" if body is None else "POST", path, body))
        self._version = (body or {}).get("weight_version", self._version)
        return 200, {
            "weight_version": self._version,
            "ranks": [{"checksums": {}, "parallelism_info": [{"tp_rank": 0}]}],
            "output_ids": [1],
            "meta_info": {"finish_reason": {"type": "stop"}, "output_token_logprobs": [[0.0, 1, None]]},
        }


@pytest.fixture(scope="module")
def requests(models, tmp_path_factory):
    source = Pretrained(str(models["qwen2"]))
    with open_mesh(Layout()) as mesh:
        placement = checkpoint_placement(source.architecture, [0])
        weights = ShardedWeights(
            placement, oracle.read_tensors(models["qwen2"]), torch.float32, mesh.job, 1 << 20
        )
        replicas = mesh.job.replicas(range(1), tp=1)
        engine = SGLangEngine(source, "float32", RolloutConfig(), tmp_path_factory.mktemp("logs"), replicas)
        engine.server = engine.sender.server = listener = Listener()
        engine.load(weights, 1)
        engine.prove_sync(weights)
        for memory in Memory:
            engine.release(memory)
            engine.resume(memory)
        engine = SGLangEngine(source, "float32", RolloutConfig(attention_dp=2), Path(os.devnull), replicas)
        engine.server = listener
        with_support = Sampling(0.6, 0.95, 4096, returns_support=True)
        for sampling in (Sampling(0.0), Sampling(0.8), Sampling(0.6, 0.95, 20), with_support):
            run_to_end(engine.generate(Request((0,), np.array([5, 6]), 8, sampling, 2**63 - 1, True)))
    return listener.requests


@pytest.fixture(scope="module")
def answers(requests, models):
    def on_one_gpu(concurrency):
        config = RolloutConfig(max_context=256, max_concurrency=concurrency)
        return server_arguments(ServedModel(models["qwen2"], "bfloat16"), config, SITES["cuda"], "key", SHARE)

    graphs = {str(concurrency): on_one_gpu(concurrency) for concurrency in (100, 1024, 5000)}
    graphs["unlimited"] = [flag for flag in graphs["1024"] if "max-running-requests" not in flag]
    python = find_python(CONFIG)
    environment, on_gpus = (
        server_environment(os.environ, python, "bfloat16", 1, SITES[at]) for at in ("cpu", "cuda")
    )
    pickles = {"cuda": CUDA_HANDLE, "other": Fraction(1)}
    asked = {
        "commands": COMMANDS | {"mistaken": [*COMMANDS["cuda"], "--moe-runner-backend=trition"]},
        "graphs": graphs,
        "requests": {"ours": requests, "mistaken": MISTAKES},
        "pickles": {name: base64.b64encode(pickle.dumps(each)).decode() for name, each in pickles.items()},
        "variables": list(on_gpus.keys() - environment.keys()),
    }
    command = [python, "-P", ROOT / "tests/support/sglang_contract.py"]
    return json.loads(run(command, input=json.dumps(asked), env=environment).stdout.splitlines()[-1])


@pytest.mark.parametrize("site", SITES)
def test_each_flag_becomes_the_setting_of_its_name(answers, site):
    flags = (argument.removeprefix("--").partition("=") for argument in COMMANDS[site])
    parsed = {name: str(value) for name, value in answers["commands"][site].items()}
    assert parsed == {name: value or "True" for name, _, value in flags}


def test_its_cuda_graphs_cover_every_batch_that_it_may_run(answers):
    assert answers["graphs"] == {"100": 100, "1024": 1024, "5000": 1024, "unlimited": 256}


@pytest.mark.parametrize("site", SITES)
def test_logits_stay_in_float32(answers, site):
    assert answers["commands"][site]["enable-fp32-lm-head"] is True


@pytest.mark.parametrize(("seeded", "sent"), [(None, 7), (True, 7), (False, None)])
def test_a_request_carries_its_seed_unless_that_is_turned_off(models, replicas, tmp_path, seeded, sent):
    source = Pretrained(str(models["qwen2"]))
    engine = SGLangEngine(source, "float32", RolloutConfig(seeded=seeded), tmp_path, replicas)
    engine.server = listener = Listener()
    run_to_end(engine.generate(Request((0,), np.array([5, 6]), 8, Sampling(0.8), 7)))
    ((_, _, body),) = listener.requests
    assert body["sampling_params"].get("sampling_seed") == sent


def test_each_request_fits_the_schema_of_its_route(requests, answers):
    objections = zip(requests, answers["requests"]["ours"], strict=True)
    assert [(path, objection) for (_, path, _), objection in objections if objection] == []
    assert {body["load_format"] for _, path, body in requests if "from_tensor" in path} == {"direct", None}
    assert {"/generate", "/resume_memory_occupation", "/weights_checker"} < {path for _, path, _ in requests}


def test_its_unpickler_admits_the_handle_of_a_cuda_tensor(answers):
    assert answers["pickles"]["cuda"] is None


def test_it_knows_the_variables_that_we_set_only_for_gpus(answers):
    assert answers["variables"] and all(answers["variables"].values()), answers["variables"]


def test_these_checks_notice_mistakes(answers):
    assert answers["commands"]["mistaken"] is None
    assert all(answers["requests"]["mistaken"]), answers["requests"]["mistaken"]
    assert "Fraction" in answers["pickles"]["other"]
