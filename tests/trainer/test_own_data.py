"""Whole runs on data and rewards as users bring them."""

import csv

import pyarrow.parquet as pq
import pytest

from megarl import UserError
from tests.support.running import GSM8K, ROOT, small_job, train_here, write_jsonl


def test_a_reward_that_hangs_crashes_and_raises_leaves_only_whole_groups_to_train_on(models, tmp_path):
    faults = [None, "loop", "crash", None, "raise", "nan", None, None]
    settings = small_job(
        models["llama"],
        tmp_path,
        reward__fn=f"{ROOT}/tests/support/rewards.py:unreliable",
        reward__timeout=1,
        rollout__group_size=8,
        rollout__save=True,
        data__shuffle=False,
        train__steps=1,
    )
    write_jsonl(
        settings["data.train"], [{"prompt": f"q{n}", "fault": fault} for n, fault in enumerate(faults)]
    )
    (metrics,) = train_here(settings)
    assert all(metrics[f"rollout/dropped/{reason}"] for reason in ("timeout", "reward_error", "unscorable"))
    assert metrics["rollout/dropped/incomplete_group"] == 4
    groups = pq.read_table(tmp_path / "run/rollouts/step_000001.parquet")["group_id"].to_pylist()
    assert groups == [0] * 8 + [3] * 8 + [6] * 8 + [7] * 8
    with (tmp_path / "run/trajectories/train_000001.csv").open(newline="", encoding="utf-8-sig") as file:
        rewards = [row["reward"] for row in csv.DictReader(file)]
    scored = [float(reward) for reward in rewards if reward]
    assert len(rewards) == 64 > len(scored) > 32
    assert metrics["reward/mean"] == pytest.approx(sum(scored) / len(scored))


def test_a_reward_that_always_fails_ends_the_run_before_its_first_step(models, tmp_path):
    settings = small_job(models["llama"], tmp_path)
    (tmp_path / "reward.py").write_text("def reward(response, row):\n    return row['gold']\n")
    with pytest.raises(UserError, match=r"(?s)reward\.py\", line 2.*KeyError: 'gold'"):
        train_here(settings)
    assert not (tmp_path / "run/metrics.jsonl").exists()


def test_a_trl_reward_that_sits_out_only_part_of_a_group_does_not_count_as_zero(models, tmp_path):
    settings = small_job(
        models["llama"], tmp_path, rollout__group_size=8, rollout__max_refill=1, data__shuffle=False
    )
    (tmp_path / "trl.py").write_text(
        "def never(completions, **_):\n    return [None]\n"
        "def sometimes(completions, **_):\n    return [1.0 if sum(map(ord, completions[0])) % 2 else None]\n"
    )
    metrics = train_here(settings | {"reward.fn": f"[{settings['reward.fn']},{tmp_path}/trl.py:never]"})
    assert metrics[0]["reward/reward"] == metrics[0]["reward/mean"]
    settings["run.dir"] = tmp_path / "other"
    with pytest.raises(UserError, match="unscorable"):
        train_here(settings | {"reward.fn": f"[{settings['reward.fn']},{tmp_path}/trl.py:sometimes]"})


def test_evaluation_has_its_own_schedule_sampling_and_figures_for_each_source(models, tmp_path):
    rows = [{"prompt": f"q{n}", "answer": n % 2, "data_source": ["even", "odd"][n % 2]} for n in range(6)]
    rows.append({"prompt": "long" * 100, "answer": 0})
    settings = small_job(
        models["llama"],
        tmp_path,
        data__eval=write_jsonl(tmp_path / "held_out.jsonl", rows),
        eval__every=2,
        eval__group_size=3,
        eval__max_new_tokens=1,
        train__steps=5,
    )
    (tmp_path / "reward.py").write_text("def reward(response, row):\n    return row['answer'] == 1\n")
    evaluated = [step for step in train_here(settings) if "eval/mean" in step]
    assert [step["step"] for step in evaluated] == [0, 2, 4, 5]
    expected = {"mean": 0.5, "pass@3": 0.5, "length": 1, "dropped/prompt_too_long": 1}
    expected |= {
        "source/odd/mean": 1,
        "source/odd/pass@3": 1,
        "source/even/pass@3": 0,
        "source/even/length": 1,
    }
    assert {name: evaluated[0][f"eval/{name}"] for name in expected} == expected


@pytest.mark.slow
@pytest.mark.skipif(not GSM8K.is_dir(), reason="needs OpenAI's GSM8K files")
def test_smollm_takes_two_steps_on_raw_gsm8k(tmp_path):
    settings = {
        "run.dir": tmp_path,
        "model.path": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "data.train": GSM8K / "train.jsonl",
        "reward.fn": "math",
        "rollout.prompts_per_step": 2,
        "rollout.group_size": 4,
        "rollout.max_new_tokens": 48,
        "train.steps": 2,
    }
    metrics = train_here(settings)
    assert [step["rollout/prompts"] for step in metrics] == [2, 2]
    assert all(step["rollout/logprob_gap"] < 1e-3 for step in metrics)
