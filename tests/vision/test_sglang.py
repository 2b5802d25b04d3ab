"""Real SGLang sees the trainer's pixels, and follows large updates of the tower too."""

import os
import shutil

import pytest
import torch

from tests.support import oracle, seeing
from tests.support.forking import run_ranks
from tests.support.running import FORKED_SGLANG, overrides, read_metrics, small_job, write_jsonl


def settings_for(model, folder, **changes):
    """Four steps of three turns an episode. Every step shows some pictures that the server has cached."""
    settings = small_job(model, folder, env__cls="tests.support.screens:Screens", env__args__folder=folder)
    settings |= {"rollout.engine": "sglang", "rollout.verify_every": 2, "rollout.bucket_mb": 0.01}
    settings |= {"rollout.save": True, "train.skip_zero_advantage": False, "train.steps": 4}
    settings |= {"rollout.prompts_per_step": 2, "rollout.group_size": 3, "rollout.max_new_tokens": 6}
    del settings["reward.fn"]
    return settings | {key.replace("__", "."): value for key, value in changes.items()}


def train(ranks, settings, module="megarl.recipes.grpo", **options):
    return run_ranks(ranks, module, *overrides(settings), env=os.environ | FORKED_SGLANG, **options)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


LEARNING, ROUTES = dict(train__freeze_vision=False), dict(train__replay_routing=True)


@pytest.mark.parametrize(
    ("kind", "ranks", "changes"),
    [
        ("qwen3_vl", 1, LEARNING | dict(rollout__max_staleness=1)),
        slow("qwen3_5", 1, LEARNING | dict(rollout__stop="[q, Z]")),
        slow("qwen3_5_moe", 1, ROUTES | dict(rollout__offload=True, rollout__top_k=40)),
        slow("qwen3_vl_moe", 2, LEARNING | ROUTES | dict(rollout__tp=2, rollout__ep=2, parallel__ep=2)),
        slow(
            "qwen3_5_moe",
            2,
            dict(rollout__tp=2, rollout__attention_dp=2, rollout__bucket_mb=8, rollout__verify_every=4),
        ),
        slow("qwen3_5", 2, dict(rollout__ranks=1, rollout__max_staleness=1)),
        slow("qwen3_vl", 3, LEARNING | dict(rollout__ranks=1, parallel__pp=2)),
        slow("qwen3_vl", 1, dict(lora__rank=4, rollout__offload=True)),
        slow("qwen3_5", 1, dict(lora__rank=4)),
    ],
)
def test_the_gap_stays_under_1e_4_over_three_large_updates(seeing_models, tmp_path, kind, ranks, changes):
    model = seeing_models[kind]
    output = train(ranks, settings_for(model, tmp_path, **changes)).stdout
    metrics = read_metrics(tmp_path / "run")
    assert [step["rollout/logprob_gap"] < 1e-4 for step in metrics] == [True] * 4
    assert "On a test picture" in output and "differently" not in output
    assert max(step.get("rollout/routing_mismatch", 0) for step in metrics) < 0.005

    def errors(step):
        """Of the first weights in transformers, against what the server gave."""
        rows, first = (
            oracle.read_rows(tmp_path / f"run/rollouts/step_00000{step}.parquet"),
            oracle.load_model(model),
        )
        assert all(len(row["images"]) == 3 for row in rows if row["first_turn"] == 0 and len(rows) == 6)
        served = [torch.tensor(row["rollout_logprobs"])[torch.tensor(row["labels"]) != -100] for row in rows]
        return (
            torch.cat([oracle.token_scores(first, row, 0.8)[0] for row in rows]) - torch.cat(served)
        ).abs()

    assert "rollout__top_k" in changes or errors(1).max() < 1e-4
    assert errors(4).mean() > (0.002 if "lora__rank" in changes else 0.02)
    before, after = oracle.read_tensors(model), oracle.read_tensors(tmp_path / "run/hf")
    moved = max((after[name] - before[name]).abs().max() for name in filter(oracle.is_in_tower, before))
    assert before.keys() == after.keys() and (
        moved > 0.005 if "train__freeze_vision" in changes else moved == 0
    )


@pytest.mark.slow
def test_in_fp8_the_tower_keeps_its_precision(tmp_path):
    model = seeing.make_model(tmp_path / "model", "qwen3_5", hidden_size=128)
    settings = settings_for(model, tmp_path, rollout__quantization="fp8", train__steps=2, train__lr=0.001)
    train(1, settings)
    assert [1e-4 < step["rollout/logprob_gap"] < 0.1 for step in read_metrics(tmp_path / "run")] == [True] * 2


@pytest.mark.slow
def test_a_server_without_three_axis_rope_is_caught_below_the_gap_limit(seeing_models, tmp_path):
    settings = settings_for(seeing_models["qwen3_vl"], tmp_path, rollout__max_logprob_gap=5)
    errors = train(1, settings, "tests.support.flattened_sglang", status=1).stderr
    assert "numbers an image's tokens like text" in errors and not (tmp_path / "run/rollouts").exists()


@pytest.mark.slow
def test_a_run_on_text_rows_serves_no_tower(seeing_models, tmp_path):
    model = shutil.copytree(seeing_models["qwen3_vl"], tmp_path / "model")
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "hi"}] * 4)
    output = train(1, small_job(model, tmp_path, rollout__engine="sglang", data__train=rows)).stdout
    assert (
        "test picture" not in output
        and "visual" not in (tmp_path / "run/logs/sglang-0/config.json").read_text()
    )
    assert [step["rollout/logprob_gap"] < 1e-4 for step in read_metrics(tmp_path / "run")] == [True] * 2
