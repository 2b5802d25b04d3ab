"""Real SGLang follows large updates of each newer family, in the form in which it is published."""

import json
import os

import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import save_file

from megarl.models.pretrained import Pretrained
from tests.support import oracle, tiny
from tests.support.forking import run_ranks
from tests.support.running import FORKED_SGLANG, overrides, read_metrics, small_job, train_here
from tests.support.stock_sglang import stock_server

CHANGES = {"glm4_moe_lite": dict(q_lora_rank=14, rms_norm_eps=1e-5), "dense_latent": dict(q_lora_rank=None)}
CHANGES["qwen3_next"] = dict(rope_parameters=dict(tiny.YARN, partial_rotary_factor=0.5))


def published(plain, kind, folder):
    if kind == "qwen3_moe":
        return tiny.save_unusually(plain, folder, "as held in memory")
    if kind == "deepseek_v3":
        tiny.in_fp8(plain, folder)
        tiny.rename_to_kimi(folder)
        return folder
    if kind == "kimi_k25":
        tiny.as_kimi_k25(plain, folder)
        return folder
    if kind.startswith("gemma4"):
        return tiny.as_published_gemma4(plain, folder)
    if kind == "gpt_oss":
        save_file(tiny.in_mxfp4(plain, folder), plain / "model.safetensors", {"format": "pt"})
        return folder
    if kind not in ("qwen3_5", "qwen3_5_moe", "gemma3"):
        return plain
    tiny.with_vision(plain, folder, kind)
    if kind != "gemma3":
        config = json.loads((folder / "config.json").read_text())
        config["text_config"]["rope_parameters"] |= dict(mrope_section=[2, 1, 1], mrope_interleaved=True)
        (folder / "config.json").write_text(json.dumps(config))
    return folder


def train(model, folder, ranks, **changes):
    """Four steps of three turns an episode. Offloading drops the server's weights between them."""
    settings = small_job(model, folder, env__cls="tests.support.envs:Counting", rollout__engine="sglang")
    settings |= {"rollout.offload": True, "rollout.verify_every": 2, "rollout.bucket_mb": 0.05}
    settings |= {"rollout.tp": ranks, "rollout.save": True, "train.skip_zero_advantage": False}
    settings |= {"rollout.prompts_per_step": 2, "rollout.max_new_tokens": 5, "train.steps": 4}
    del settings["reward.fn"]
    settings |= {key.replace("__", "."): value for key, value in changes.items()}
    output = run_ranks(ranks, "megarl.recipes.grpo", *overrides(settings), env=os.environ | FORKED_SGLANG)
    return read_metrics(folder / "run"), output.stdout


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("kind", "ranks"),
    [
        ("qwen3_5_moe", 1),
        slow("deepseek_v3", 1),
        slow("kimi_k25", 1),
        *(slow(kind, ranks) for kind in tiny.NEWEST_KINDS for ranks in (1, 2)),
        *(
            slow(kind, 1)
            for kind in ("qwen3_5", "glm4_moe", "glm4_moe_lite", "dense_latent", "gemma3", "qwen3_moe")
        ),
        *(
            slow(kind, 2)
            for kind in (*tiny.NEWER_KINDS, "dense_latent", "llama", "qwen2", "mistral", "qwen3")
        ),
    ],
)
def test_the_gap_stays_under_1e_4_over_three_large_updates(tmp_path, kind, ranks):
    plain = tiny.make_model(
        tmp_path / "plain", kind.replace("kimi_k25", "deepseek_v3"), **CHANGES.get(kind, {})
    )
    has_experts = any(".experts." in key for key in oracle.read_tensors(plain))
    model = published(plain, kind, tmp_path / "model")
    metrics, output = train(model, tmp_path, ranks, train__replay_routing=has_experts, rollout__stop="[q, Z]")
    assert [step["rollout/logprob_gap"] < 1e-4 for step in metrics] == [True] * 4
    assert all(1 <= step["sync/received_share"] <= 1.25 for step in metrics)
    assert [line for line in output.splitlines() if line.startswith("warning")] == []
    assert ("inner norms" in output) == (kind == "glm4_moe_lite")
    assert ("actor/importance_weight" in metrics[0]) == (kind == "glm4_moe_lite")
    if has_experts:
        assert max(step["rollout/routing_mismatch"] for step in metrics) < 0.005

    # The updates are large: the first weights are far from what the server gave at the last step.
    first, row = oracle.load_model(plain), pq.read_table(tmp_path / "run/rollouts/step_000004.parquet")
    row = row.to_pylist()[0]
    served = torch.tensor(row["rollout_logprobs"])[torch.tensor(row["labels"]) != -100]
    assert (oracle.token_scores(first, row, 0.8)[0] - served).abs().mean() > 0.02


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind", ["qwen3_next", "minimax_m2", "nemotron_h", "nemotron_latent", "gpt_oss", "gemma4_moe", "gemma4_e"]
)
def test_sglang_with_our_corrections_loads_the_export_of_a_published_form(tmp_path, kind):
    """These are published with the fields of transformers 4, some of which SGLang reads and 5 omits."""
    model = tiny.make_model(tmp_path / "model", kind)
    config = json.loads((model / "config.json").read_text())
    config |= dict(Pretrained(str(model)).architecture.sglang.fields)
    if kind in ("qwen3_next", "minimax_m2"):
        config["rope_theta"] = config.pop("rope_parameters")["rope_theta"]
    (model / "config.json").write_text(json.dumps(config))
    train_here(small_job(model, tmp_path, train__steps=1))
    ids, request = list(range(3, 40)), dict(sampling_params={"max_new_tokens": 0}, return_logprob=True)
    with stock_server(tmp_path / "run/hf", tmp_path) as (server, _):
        reply = server.call("/generate", input_ids=ids, logprob_start_len=0, **request)
    served = torch.tensor([each[0] for each in reply["meta_info"]["input_token_logprobs"][1:]])
    row = {"input_ids": ids[:-1], "labels": ids[1:]}
    assert (
        oracle.token_scores(oracle.load_model(tmp_path / "run/hf"), row, 1)[0] - served
    ).abs().max() < 1e-4


@pytest.mark.slow
def test_routes_and_sampling_supports_are_joined_over_the_pieces_of_a_long_turn(models, tmp_path):
    changes = dict(rollout__max_new_tokens=60, rollout__stop="[never]", rollout__top_k=50, train__steps=1)
    (step,), _ = train(models["qwen3_5_moe"], tmp_path, 1, train__replay_routing=True, **changes)
    assert step["rollout/response_tokens"] > 32 * step["rollout/turns"]
    assert step["rollout/logprob_gap"] < 1e-4 and step["rollout/routing_mismatch"] < 0.005


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["qwen3_5_moe", "deepseek_v3"])
def test_in_bf16_the_gap_is_that_of_rounding(models, tmp_path, kind):
    metrics, _ = train(models[kind], tmp_path, 1, model__dtype="bfloat16", train__replay_routing=True)
    assert [step["rollout/logprob_gap"] < 0.05 for step in metrics] == [True] * 4
