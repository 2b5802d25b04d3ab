"""PPO, step-wise training and the GRPO variants, as whole runs."""

import csv
import os

import pyarrow.parquet as pq
import pytest
import torch

import megarl
from megarl.recipes.grpo.__main__ import train
from tests.support import oracle
from tests.support.running import (
    FORKED_SGLANG,
    ROOT,
    overrides,
    read_metrics,
    run,
    small_job,
    torchrun,
    train_here,
    write_jsonl,
)


def stepwise_job(model, folder, **changes):
    settings = small_job(
        model, folder, env__cls=f"{ROOT}/tests/support/envs.py:Counting", rollout__save=True, **changes
    )
    write_jsonl(settings["data.train"], [{"turns": 1 + n % 3} for n in range(8)])
    return settings | {"reward.fn": "null", "critic.lr": 0.01}


def assert_trained_as_the_oracle_would(model, folder, **options):
    expected = oracle.train(model, sorted((folder / "rollouts").iterdir()), 0.8, 0.01, 0.001, **options)
    assert oracle.worst_error(oracle.read_tensors(folder / "hf"), expected.weights) < (1e-5, "")
    assert max(step["rollout/logprob_gap"] for step in read_metrics(folder)) < 1e-4


@pytest.mark.parametrize(
    ("estimator", "window"),
    [
        ("grpo", False),
        ("turn_returns", True),
        ("gae", True),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [("grpo", True), ("turn_returns", False), ("gae", False)]
        ),
    ],
)
def test_each_way_of_giving_credit_matches_the_oracle_with_turns_merged_or_apart(
    models, tmp_path, estimator, window
):
    settings = stepwise_job(
        models["llama"], tmp_path, algorithm__estimator=estimator, env__args__window=window
    )
    metrics = train_here(settings, "stepwise")
    assert_trained_as_the_oracle_would(models["llama"], tmp_path / "run", estimator=estimator)
    samples = len(pq.read_table(tmp_path / "run/rollouts/step_000001.parquet"))
    assert (
        samples == 16 * metrics[0]["rollout/turns"] if window else samples < 16 * metrics[0]["rollout/turns"]
    )
    with (tmp_path / "run/trajectories/train_000001.csv").open(newline="", encoding="utf-8-sig") as file:
        assert max(row["response"].count("[user]\nmore") for row in csv.DictReader(file)) == 3


def test_an_environment_needs_no_data_and_the_step_wise_recipe_needs_an_environment(models, tmp_path):
    settings = stepwise_job(models["llama"], tmp_path) | {"data.train": "null"}
    assert [step["rollout/turns"] for step in train_here(settings, "stepwise")] == [3, 3]
    with pytest.raises(megarl.UserError, match=r"env\.cls is required"):
        train_here(small_job(models["llama"], tmp_path), "stepwise")


def test_during_the_warm_up_only_the_critic_learns(models, tmp_path):
    changes = dict(algorithm__estimator="gae", critic__warmup_steps=2, critic__lr=0.01, rollout__group_size=1)
    first, second = train_here(small_job(models["llama"], tmp_path, rollout__offload=True, **changes), "ppo")
    assert first["critic/value"] == 0 < second["critic/value"]
    torch.testing.assert_close(
        oracle.read_tensors(tmp_path / "run/hf"), oracle.read_tensors(models["llama"]), rtol=0, atol=0
    )
    with pytest.raises(megarl.UserError, match="needs the ppo recipe"):
        train_here(small_job(models["llama"], tmp_path, **changes))


@pytest.mark.parametrize("name", ["dapo", "dr_grpo", "gspo"])
def test_the_grpo_variants_run(models, tmp_path, name):
    train(
        megarl.load_config(
            [f"{ROOT}/recipes/grpo/{name}.yaml", *overrides(small_job(models["llama"], tmp_path))]
        )
    )
    assert all(step["actor/grad_norm"] > 0 for step in read_metrics(tmp_path / "run"))


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "estimator"), [("ppo", "gae"), ("stepwise", "turn_returns")])
def test_the_recipe_runs_at_tp2_pp2_through_real_sglang(models, tmp_path, recipe, estimator):
    layout = dict(
        parallel__tp=2, parallel__pp=2, rollout__engine="sglang", rollout__tp=2, rollout__offload=True
    )
    if recipe == "ppo":
        settings = small_job(models["llama"], tmp_path, rollout__save=True, critic__lr=0.01, **layout)
    else:
        settings = stepwise_job(models["llama"], tmp_path, algorithm__estimator=estimator, **layout)
    run(
        [*torchrun(4), "-m", f"megarl.recipes.{recipe}", *overrides(settings)], env=os.environ | FORKED_SGLANG
    )
    assert_trained_as_the_oracle_would(models["llama"], tmp_path / "run", estimator=estimator)
