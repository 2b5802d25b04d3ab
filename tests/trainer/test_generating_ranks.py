"""Runs in which some ranks only generate."""

import json
import os
from dataclasses import replace

import pytest
import torch

import megarl
from megarl.generation.balance import BusyTime, advise
from megarl.models.pretrained import Pretrained
from megarl.trainer.resolve import resolve_for_any_machine
from tests.support import oracle
from tests.support.forking import run_ranks
from tests.support.running import (
    FORKED_SGLANG,
    outcome,
    overrides,
    read_metrics,
    small_job,
    train_here,
    write_jsonl,
)
from tests.support.stale import (
    assert_each_prompt_is_trained_once_and_in_time,
    assert_like_transformers,
    continued_turns,
    stale_job,
)

slow = pytest.mark.slow
SGLANG = dict(rollout__engine="sglang", rollout__verify_every=2)


@pytest.mark.parametrize(
    ("kind", "ranks", "changes"),
    [
        ("llama", 4, dict(rollout__ranks=2, parallel__tp=2)),
        pytest.param("llama", 2, dict(rollout__ranks=1, **SGLANG), marks=pytest.mark.slow),
        pytest.param("llama", 2, {}, marks=slow),
        pytest.param("llama", 1, dict(rollout__offload=True, **SGLANG), marks=slow),
        pytest.param("llama", 4, dict(rollout__ranks=2, rollout__tp=2, parallel__pp=2, **SGLANG), marks=slow),
        pytest.param("qwen3_5", 2, dict(rollout__ranks=1, **SGLANG), marks=slow),
        pytest.param(
            "qwen3_moe", 3, dict(rollout__ranks=1, parallel__ep=2), marks=[slow, pytest.mark.layout]
        ),
        pytest.param(
            "llama",
            5,
            dict(rollout__ranks=1, parallel__tp=2, parallel__pp=2),
            marks=[slow, pytest.mark.layout],
        ),
    ],
)
def test_every_logprob_and_the_weights_are_those_of_transformers(models, tmp_path, kind, ranks, changes):
    settings = stale_job(
        models[kind], tmp_path, train__steps=8, rollout__bucket_mb=0.05, eval__every=4, **changes
    )
    settings["data.eval"] = write_jsonl(
        tmp_path / "eval.jsonl", [{"prompt": "q", "answer": n} for n in "123"]
    )
    result = run_ranks(ranks, "megarl.recipes.stepwise", *overrides(settings), env=os.environ | FORKED_SGLANG)
    assert "warning" not in result.stdout and not result.stderr
    assert_each_prompt_is_trained_once_and_in_time(tmp_path / "run", staleness=2, per_step=2, steps=8)
    assert_like_transformers(models[kind], tmp_path / "run")
    assert continued_turns(tmp_path / "run") > 0
    _, *steps = read_metrics(tmp_path / "run")
    assert steps[3]["eval/scored"] == 1 and all("rollout/logprob_gap" in step for step in steps)
    if "rollout__ranks" in changes:
        assert all(
            0 <= step[f"speed/{side}_idle"] <= 1 for step in steps for side in ("trainer", "generator")
        )


@slow
def test_sglang_continues_turns_with_their_routes_sampling_supports_and_stop_strings(models, tmp_path):
    changes = dict(train__replay_routing=True, rollout__top_k=20, rollout__stop="[AB]", **SGLANG)
    settings = stale_job(models["qwen3_moe"], tmp_path, train__steps=8, **changes)
    run_ranks(1, "megarl.recipes.stepwise", *overrides(settings), env=os.environ | FORKED_SGLANG)
    assert_each_prompt_is_trained_once_and_in_time(tmp_path / "run", staleness=2, per_step=2, steps=8)
    assert continued_turns(tmp_path / "run") > 0


@pytest.mark.slow
def test_without_staleness_it_trains_as_one_rank_does_and_resumes_with_its_sampler(models, tmp_path):
    changes = dict(
        data__sampler="unsolved", data__sampler_args="{score: 0.1}", rollout__save=True, train__steps=8
    )
    alone = small_job(models["llama"], tmp_path / "alone", **changes)
    train_here(alone)
    split = small_job(models["llama"], tmp_path / "split", rollout__ranks=1, **changes)
    run_ranks(2, "megarl.recipes.grpo", *overrides(split | {"train.steps": 5}))
    assert "Resuming after step 5" in run_ranks(2, "megarl.recipes.grpo", *overrides(split)).stdout
    (_, expected), (_, found) = outcome(alone["run.dir"]), outcome(split["run.dir"])
    assert {name: found[name] for name in found if "csv" in name} == {
        name: expected[name] for name in expected if "csv" in name
    }
    weights = [oracle.read_tensors(each["run.dir"] / "hf") for each in (split, alone)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_a_step_that_the_generating_rank_gives_up_is_a_saved_stop_with_one_message(models, tmp_path):
    changes = dict(rollout__ranks=1, rollout__filter_groups=True, rollout__max_refill=2, data__shuffle=False)
    settings = small_job(models["llama"], tmp_path, **changes)
    (tmp_path / "reward.py").write_text(
        "def reward(response, row):\n    return sum(map(ord, response)) * (int(row['answer']) < 4)\n"
    )
    error = run_ranks(2, "megarl.recipes.grpo", *overrides(settings), status=2).stderr
    assert error.count("error:") == 1 and "only 0 of 8 prompts" in error
    state = json.loads((tmp_path / "run/checkpoints/step_000001/state.json").read_text())
    assert state["parts"]["rollouts"] == {"next_prompt": 4}


def resolved(model, folder, world, **changes):
    config = megarl.load_config(overrides(small_job(model, folder, **changes)))
    return resolve_for_any_machine(config, Pretrained(str(model)), world, on_cuda=True)


@pytest.mark.parametrize(
    ("world", "changes", "message"),
    [
        (1, dict(rollout__ranks=1), "rollout.ranks=1 leaves no rank to train"),
        (
            4,
            dict(rollout__ranks=1, parallel__tp=2),
            "rollout.ranks=1 leaves 3 of 4 ranks to train, and parallel",
        ),
        (4, dict(rollout__ranks=1, rollout__tp=2), "rollout.ranks=1 must be a multiple of rollout.tp=2"),
    ],
)
def test_a_split_that_cannot_work_is_refused(models, tmp_path, world, changes, message):
    with pytest.raises(megarl.UserError, match=message):
        resolved(models["llama"], tmp_path, world, **changes)


def test_nothing_is_offloaded(models, tmp_path):
    assert resolved(models["llama"], tmp_path, 2).rollout.offload
    assert not resolved(models["llama"], tmp_path, 2, rollout__ranks=1).rollout.offload


def test_the_advice_names_a_split_that_the_layout_allows(models, tmp_path):
    config = resolved(
        models["llama"], tmp_path, 8, rollout__ranks=2, rollout__max_staleness=1, parallel__tp=2
    )
    model = Pretrained(str(models["llama"])).architecture
    # Six trainers for 3 s and two replicas for 10 s. Three replicas would leave five trainers, at TP 2.
    assert advise(BusyTime(10, 3, 10), config, model, 8).startswith("rollout.ranks=4 may be up to 2.0 times")
    assert advise(BusyTime(10, 9, 10), config, model, 8) is None
    assert "slow episodes" in advise(BusyTime(10, 3, 3), config, model, 8)
    in_turns = replace(config, rollout=replace(config.rollout, max_staleness=0))
    assert "rollout.max_staleness=1" in advise(BusyTime(10, 5, 5), in_turns, model, 8)


def test_a_reward_that_goes_down_between_steps_costs_no_prompt(models, tmp_path):
    changes = dict(rollout__ranks=1, rollout__max_staleness=2, rollout__max_new_tokens=1, data__shuffle=False)
    settings = small_job(models["llama"], tmp_path, train__steps=8, reward__retries=0, **changes)
    (tmp_path / "reward.py").write_text(
        "def reward(response, row):\n    assert int(row['answer']) < 8\n    return sum(map(ord, response))\n"
    )
    rows = [{"prompt": "q", "answer": str(number)} for number in range(400)]
    settings["data.train"] = write_jsonl(tmp_path / "many.jsonl", rows)
    error = run_ranks(2, "tests.support.slow_trainer", *overrides(settings), status=1).stderr
    assert error.count("error:") == 1 and "prompts in a row" in error
    (checkpoint,) = (tmp_path / "run/checkpoints").glob("step_*")
    assert checkpoint.name == "step_000001"
    assert json.loads((checkpoint / "state.json").read_text())["parts"]["rollouts"]["next_prompt"] <= 8
