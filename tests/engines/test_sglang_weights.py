"""Every parameter on every rank of real SGLang servers, by SHA-256, after an update."""

import hashlib
import json
import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from megarl.engines.sglang.ports import reserve_port
from megarl.models import serving
from tests.support import oracle
from tests.support.forking import run_ranks
from tests.support.running import FORKED_SGLANG, ROOT, overrides, read_metrics, run, small_job, train_here

OBSERVED = ["-m", "tests.support.observed_sglang", "grpo", "0"]


def expected_checksums(tensors, tp, rank):
    """SGLang's layout, written out plainly and apart from the parameter table."""

    def part(name, axis=0):
        return tensors[name].chunk(tp, axis)[rank]

    def expert_stack(name, *projections, axis=0):
        prefix = name.partition(".experts.")[0]
        experts = [[part(f"{prefix}.experts.{n}.{p}.weight", axis) for p in projections] for n in range(4)]
        return prefix, torch.stack([torch.cat(each) for each in experts])

    shards = {}
    for name, tensor in tensors.items():
        if "embed_tokens" in name or "lm_head" in name:
            shards[name] = torch.cat([tensor, tensor.new_zeros(128 - len(tensor), 32)]).chunk(tp)[rank]
        elif ".experts." in name:
            gate, up, down = ("w1", "w3", "w2") if "sparse" in name else ("gate_proj", "up_proj", "down_proj")
            prefix, shards_13 = expert_stack(name, gate, up)
            shards[f"{prefix}.experts.w13_weight"] = shards_13
            shards[f"{prefix}.experts.w2_weight"] = expert_stack(name, down, axis=1)[1]
        elif "q_proj" in name:
            shards[name.replace("q_proj", "qkv_proj")] = torch.cat(
                [part(name.replace("q_proj", f"{x}_proj")) for x in "qkv"]
            )
        elif "gate_proj" in name:
            shards[name.replace("gate_proj", "gate_up_proj")] = torch.cat(
                [part(name), part(name.replace("gate", "up"))]
            )
        elif "o_proj" in name or "down_proj" in name:
            shards[name] = part(name, 1)
        elif "_proj" not in name:
            shards[name] = tensor
    return {
        name: hashlib.sha256(t.contiguous().view(torch.uint8).numpy()).hexdigest()
        for name, t in shards.items()
    }


def job(model, folder, engine_tp, **changes):
    """The closing evaluation gives the engine the weights that are exported."""
    settings = dict(
        rollout__engine="sglang", rollout__tp=engine_tp, rollout__bucket_mb=0.1, eval__max_prompts=1
    )
    return overrides(small_job(model, folder, data__eval=folder / "prompts.jsonl", **settings | changes))


def assert_servers_hold_the_export(model, folder, ranks, engine_tp):
    final, initial = oracle.read_tensors(folder / "run/hf"), oracle.read_tensors(model)
    assert not any(torch.equal(final[name], initial[name]) for name in final if "norm" not in name)
    for leader in range(0, ranks, engine_tp):
        held = json.loads((folder / f"run/checksums-{leader}.json").read_text())
        assert held == [expected_checksums(final, engine_tp, rank) for rank in range(engine_tp)]
        calls = json.loads((folder / f"run/calls-{leader}.json").read_text())
        assert "/update_weights_from_tensor" not in calls[calls.index("step 1") :]  # which is by name


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("kind", "engine_tp", "changes"),
    [
        ("qwen3_moe", 2, dict(parallel__pp=2)),
        slow("mixtral", 2, dict(parallel__tp=2, parallel__etp=1, parallel__ep=2)),
        slow("qwen3_moe", 1, dict(parallel__tp=2)),
        slow("qwen2", 2, dict(parallel__pp=2, model__dtype="bfloat16")),
        slow("qwen3", 1, dict(parallel__tp=2)),
    ],
    ids=["moe_below_pp2", "moe_equal", "moe_above", "dense_below_pp2_bf16", "dense_above"],
)
def test_each_rank_of_the_server_holds_its_shard_bit_for_bit(models, tmp_path, kind, engine_tp, changes):
    arguments = job(models[kind], tmp_path, engine_tp, **changes)
    output = run_ranks(2, *OBSERVED[1:], *arguments, env=os.environ | FORKED_SGLANG).stdout
    assert "warning" not in output  # of a fallback, or of a logprob gap
    assert_servers_hold_the_export(models[kind], tmp_path, 2, engine_tp)


@pytest.fixture
def port():
    with reserve_port() as reserved:
        yield reserved


@pytest.mark.slow
@pytest.mark.parametrize("attention_dp", [1, 2])
def test_a_replica_may_span_nodes(models, port, tmp_path, attention_dp):
    """Two torchrun agents on loopback are two nodes."""
    model = models["mistral" if attention_dp == 1 else "qwen3_moe"]
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nnodes=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    arguments = [*OBSERVED, *job(model, tmp_path, 2, parallel__tp=2, rollout__attention_dp=attention_dp)]
    environment = os.environ | FORKED_SGLANG | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    with subprocess.Popen([*launcher, "--node-rank=1", *arguments], cwd=ROOT, env=environment) as second:
        try:
            run([*launcher, "--node-rank=0", *arguments], env=environment)
            assert second.wait(60) == 0
        finally:
            second.terminate()
    assert sorted(log.name for log in (tmp_path / "run/logs").glob("*.log")) == [
        "sglang-0.log",
        "sglang-1.log",
    ]
    assert max(step.get("rollout/logprob_gap", 0) for step in read_metrics(tmp_path / "run")) < 1e-4
    if attention_dp == 1:
        assert_servers_hold_the_export(model, tmp_path, 2, 2)


def test_where_sglang_lays_a_parameter_out_differently_that_kind_alone_goes_by_name(
    models, tmp_path, monkeypatch, capsys
):
    """As if its back end kept up before gate: our shards have the right shape, and the wrong contents."""
    usual = serving.shards_by_rank

    def swapped(parameter, model, layout):
        if "gate_up" in parameter.name:
            (entry,) = parameter.entries
            parameter = replace(
                parameter, entries=(replace(entry, tensors=dict(reversed(entry.tensors.items()))),)
            )
        return usual(parameter, model, layout)

    monkeypatch.setattr(serving, "shards_by_rank", swapped)
    monkeypatch.setenv("PYTHONPATH", FORKED_SGLANG["PYTHONPATH"])
    metrics = train_here(
        small_job(models["llama"], tmp_path, rollout__engine="sglang", rollout__verify_every=2)
    )
    assert "SGLang lays out mlp.gate_up_proj.weight differently than expected" in capsys.readouterr().out
    assert max(step["rollout/logprob_gap"] for step in metrics) < 1e-4
