"""GRPO on the tuned path: real SGLang with expert parallelism, attention DP and FP8, over large updates."""

import hashlib
import json
import os
import re

import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import save_file

from tests.support import oracle, tiny
from tests.support.forking import run_ranks
from tests.support.quantized import WIDE_KINDS, quantize
from tests.support.running import FORKED_SGLANG, overrides, read_metrics, small_job

EP, DP = {"rollout.ep": 2}, {"rollout.attention_dp": 2}
FP8 = {"rollout.quantization": "fp8", "train.lr": 0.002}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def train(model, folder, ranks, changes):
    """Four steps, so three updates reach the engine."""
    settings = small_job(model, folder, rollout__engine="sglang", rollout__tp=2, train__steps=4)
    settings |= {"rollout.save": True, "rollout.verify_every": 3, "rollout.bucket_mb": 0.2}
    settings |= {"rollout.offload": True, "rollout.prompts_per_step": 2, "rollout.max_new_tokens": 5}
    arguments = overrides(settings | changes)
    output = run_ranks(
        ranks, "tests.support.kept_versions", "grpo", *arguments, env=os.environ | FORKED_SGLANG
    )
    assert "warning" not in output.stdout  # of a fallback, or of a logprob gap
    assert all(0 < step["sync/received_share"] <= 1.25 for step in read_metrics(folder / "run"))
    return folder / "run"


def worst_gap(run, step, models):
    """Between the engine's logprobs in a step and those of `models[version]`."""
    gaps = []
    for row in pq.read_table(run / f"rollouts/step_{step:06}.parquet").to_pylist():
        trained = torch.tensor(row["labels"]) != -100
        versions = torch.tensor(row.get("weight_versions", [step - 1] * len(trained)))[trained]
        with torch.no_grad():
            scores = {v: oracle.token_scores(models[v], row, 0.8)[0] for v in versions.unique().tolist()}
        expected = torch.stack([scores[version][place] for place, version in enumerate(versions.tolist())])
        gap = (expected - torch.tensor(row["rollout_logprobs"])[trained]).abs()
        # After an update, the engine routed the earlier tokens anew, and those routes are not kept.
        gaps.append((gap[versions == versions[0]] if getattr(models[0], "replays", False) else gap).max())
    return max(gaps)


def assert_engine_follows(run, models):
    assert [worst_gap(run, step, models) < 1e-4 for step in (1, 2, 3, 4)] == [True] * 4
    assert worst_gap(run, 4, [models[0]] * 4) > 0.05  # the updates are large


STALE = {"rollout.ranks": 2, "rollout.max_staleness": 1, "train.replay_routing": True}


@pytest.mark.parametrize(
    ("kind", "ranks", "changes"),
    [
        slow("deepseek_v3", 3, EP | DP | STALE),
        slow("qwen3_moe", 2, EP | {"parallel.tp": 2}),
        slow("qwen3_moe", 2, DP | {"parallel.ep": 2}),
        slow("qwen3_moe", 3, EP | STALE),
        slow("qwen3_moe", 3, DP | STALE),
        slow("qwen3_moe", 4, EP | DP | {"rollout.tp": 4, "parallel.pp": 2, "train.replay_routing": True}),
        slow("qwen3_moe", 2, EP | DP | {"lora.rank": 4, "train.lr": 0.03}),
        slow("qwen3_moe", 2, EP | {"lora.rank": 4, "train.lr": 0.03}),
        slow("mixtral", 2, EP),
        slow("glm4_moe", 2, EP | DP | {"train.replay_routing": True}),
        slow("qwen3_5_moe", 2, EP | DP | {"train.replay_routing": True}),
        slow("qwen3_next", 2, EP | DP | {"train.replay_routing": True}),
        slow("minimax_m2", 2, EP | DP | {"train.replay_routing": True}),
        slow("nemotron_latent", 2, EP | {"train.replay_routing": True}),
        slow("nemotron_moe", 2, {"lora.rank": 4, "train.lr": 0.03}),
        slow("gpt_oss", 2, EP | {"train.replay_routing": True}),
        slow("gpt_oss", 2, {"lora.rank": 4, "train.lr": 0.03}),
        slow("gemma4_moe", 2, EP | {"train.replay_routing": True}),
        slow("gemma4_e", 2, {"lora.rank": 4, "train.lr": 0.03}),
        slow("minimax_m2", 4, {"rollout.tp": 4, "lora.rank": 4, "train.lr": 0.03}),
    ],
)
def test_the_engine_is_within_1e_4_of_transformers(models, tmp_path, kind, ranks, changes):
    run = train(models[kind], tmp_path, ranks, changes)
    versions = [oracle.load_model(run / f"version-{number}") for number in range(4)]
    assert_engine_follows(run, versions)
    if "train.replay_routing" in changes:  # the saved routes are those that gave the engine's logprobs
        for model in versions:
            model.replays = True
        assert_engine_follows(run, versions)


def dequantized(run, version, unquantized):
    """transformers' model for a version, as FP8 rounds it. `unquantized` are parts of names."""
    tensors = oracle.read_tensors(folder := run / f"version-{version}")
    for name, tensor in tensors.items():
        if (
            re.search(r"proj|\.w\d", name)
            and tensor.dim() == 2
            and not any(part in name for part in unquantized)
        ):
            tensors[name] = quantize(tensor)[2]
    copy = tiny.without_weights(folder, run / f"dequantized-{version}")
    save_file(tensors, copy / "model.safetensors", {"format": "pt"})
    return oracle.load_model(copy)


def sha256(tensor):
    return hashlib.sha256(tensor.contiguous().view(torch.uint8).numpy()).hexdigest()


def expected_in_fp8(tensors, rank):
    """Of Qwen3-MoE at EP 2 and attention TP 2. Each tensor is quantised whole, and then cut."""
    checksums = {}
    for layer in ("model.layers.0", "model.layers.1"):
        for form, suffix in enumerate(("", "_scale_inv")):
            whole = {
                name.removeprefix(f"{layer}.").removesuffix("_proj.weight"): quantize(tensor)[form]
                for name, tensor in tensors.items()
                if name.startswith(layer) and "_proj" in name
            }
            experts = [f"mlp.experts.{number}" for number in (2 * rank, 2 * rank + 1)]
            shards = {
                "self_attn.qkv_proj.weight": torch.cat(
                    [whole[f"self_attn.{x}"].chunk(2)[rank] for x in "qkv"]
                ),
                "self_attn.o_proj.weight": whole["self_attn.o"].chunk(2, 1)[rank],
                "mlp.experts.w13_weight": torch.cat(
                    [whole[f"{e}.{x}"] for e in experts for x in ("gate", "up")]
                ),
                "mlp.experts.w2_weight": torch.cat([whole[f"{e}.down"] for e in experts]),
            }
            checksums |= {f"{layer}.{name}{suffix}": sha256(shard) for name, shard in shards.items()}
    return checksums


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (2, {"parallel.tp": 2}),  # which cuts the experts' 384 rows inside a block
        slow(4, {"parallel.pp": 2, "parallel.ep": 2}),
        slow(4, {"parallel.tp": 2, "rollout.ranks": 2}),
    ],
)
def test_in_fp8_the_engine_holds_the_bytes_of_quantising_whole_tensors(tmp_path, ranks, layout):
    model = tiny.make_model(tmp_path / "model", "qwen3_moe", **WIDE_KINDS["qwen3_moe"])
    run = train(model, tmp_path, ranks, FP8 | EP | layout)
    for version in range(4):
        tensors = oracle.read_tensors(run / f"version-{version}")
        for rank, held in enumerate(json.loads((run / f"held-{version}.json").read_text())):
            assert expected_in_fp8(tensors, rank).items() <= held.items()
    assert_engine_follows(run, [dequantized(run, version, []) for version in range(4)])
    assert "importance: truncate" in (run / "config.yaml").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "changes", "unquantized"),
    [
        ("llama", {"parallel.tp": 2, "rollout.tp": 1}, []),
        ("llama", {"lora.rank": 4, "train.lr": 0.02}, []),
        ("deepseek_v3", DP | {"parallel.tp": 2}, ["kv_b_proj"]),
        ("glm4_moe", EP | DP | {"train.replay_routing": True}, ["shared_experts"]),  # 64 rows a rank
        ("qwen3_5_moe", EP, ["in_proj_a", "in_proj_b"]),
        ("qwen3_next", EP, ["in_proj_ba"]),
        ("minimax_m2", EP, []),
        ("gemma4", {}, []),
        ("nemotron_moe", EP, ["in_proj"]),  # whose rows for the time steps fill no block
    ],
)
def test_in_fp8_other_families_are_within_1e_4_of_transformers(tmp_path, kind, changes, unquantized):
    run = train(tiny.make_model(tmp_path / "model", kind, **WIDE_KINDS[kind]), tmp_path, 2, FP8 | changes)
    assert_engine_follows(run, [dequantized(run, version, unquantized) for version in range(4)])
