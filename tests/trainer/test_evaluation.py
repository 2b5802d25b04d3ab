"""Evaluation as part of whole runs."""

import json

import pytest
import torch

import megarl
from tests.support import oracle
from tests.support.running import small_job, train_here, write_jsonl


@pytest.fixture
def settings(models, tmp_path):
    rows = [{"prompt": f"q{n}", "answer": n % 3, "id": f"row-{n}"} for n in range(12)]
    return small_job(models["llama"], tmp_path, data__eval=write_jsonl(tmp_path / "held_out.jsonl", rows))


@pytest.mark.usefixtures("short_backoff")
def test_evaluating_alone_builds_no_optimizer_and_episodes_that_time_out_have_not_passed(
    settings, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr("megarl.workers.learner.Optimizer", None)
    monkeypatch.setattr("megarl.workers.learner.wrap_in_ddp", None)
    (tmp_path / "slow.py").write_text(
        "import asyncio\nasync def f(response, row):\n"
        "    await asyncio.sleep(60 * bool(row['answer']))\n    return 1\n"
    )
    del settings["data.train"], settings["reward.fn"]
    settings |= {"train.steps": 0, "eval.reward_fn": f"{tmp_path}/slow.py:f", "reward.timeout": 1}
    (metrics,) = train_here(settings | {"reward.on_failure": 1, "algorithm.estimator": "gae"}, "ppo")
    assert [metrics[f"eval/{name}"] for name in ("mean", "scored", "pass@1")] == [1, 1 / 3, 1 / 3]
    output = capsys.readouterr().out
    assert "eval 1.000 ± 0.000 (33% scored)  pass@1 0.333" in output and "passes when f scores 1" in output
    assert (tmp_path / "run/status").read_text() == "finished\n" and not (tmp_path / "run/hf").exists()


def test_evaluation_has_its_own_length_limit_and_warns_of_greedy_repeats(settings, tmp_path, capsys):
    settings |= {
        "train.steps": 0,
        "reward.fn": "[overlong,math]",
        "eval.max_new_tokens": 2,
        "eval.group_size": 2,
    }
    (metrics,) = train_here(settings | {"eval.pass_at": "[1,2]", "log.trajectories": "jsonl"})
    assert metrics["eval/overlong"] == -1 and metrics["eval/pass@1"] == metrics["eval/pass@2"]
    assert "evaluation is greedy" in capsys.readouterr().out
    first = json.loads((tmp_path / "run/trajectories/eval_000000.jsonl").read_text().splitlines()[2])
    expected = dict(row_id="row-1", answer=1, prompt_tokens=7, response_tokens=2, ending="token_limit")
    assert {name: first[name] for name in expected} == expected
    assert list(first["scores"]) == ["overlong", "math"] and first["extracted"] is not None
    assert first["messages"] == [
        {"role": "user", "content": "q1"},
        {"role": "assistant", "content": first["response"], "turn": 1},
    ]


@pytest.mark.parametrize(("mode", "step"), [("max", 2), ("min", 0)])
def test_the_best_model_is_that_of_its_step_also_across_a_resume(settings, models, tmp_path, mode, step):
    (tmp_path / "peak.py").write_text(
        "def f(completions, trainer_state, **_):\n"
        "    return [-abs(trainer_state.global_step - 2)] * len(completions)\n"
    )
    settings |= {"eval.reward_fn": f"{tmp_path}/peak.py:f", "eval.every": 1, "eval.max_prompts": 1}
    settings |= {"checkpoint.best": "eval/mean", "checkpoint.best_mode": mode, "rollout.offload": True}
    train_here(settings)
    expected = oracle.read_tensors(tmp_path / "run/hf" if step else models["llama"])
    expected = {name: tensor.clone() for name, tensor in expected.items()}
    train_here(settings | {"train.steps": 3})
    assert json.loads((tmp_path / "run/best/best.json").read_text())["step"] == step
    torch.testing.assert_close(oracle.read_tensors(tmp_path / "run/best"), expected, rtol=0, atol=0)


@pytest.mark.usefixtures("short_backoff")
def test_a_mean_over_few_episodes_does_not_win_and_one_lost_episode_does_not_lose(settings, tmp_path):
    (tmp_path / "patchy.py").write_text(
        "def f(completions, trainer_state, id, **_):\n"
        "    score, scored = [(0.2, 12), (0.8, 11), (0.3, 12), (1, 2)][trainer_state.global_step]\n"
        "    return [score if int(id[0][4:]) < scored else None]\n"
    )
    settings |= {"eval.reward_fn": f"{tmp_path}/patchy.py:f", "eval.every": 1, "train.steps": 3}
    train_here(settings | {"checkpoint.best": "eval/mean"})
    assert json.loads((tmp_path / "run/best/best.json").read_text())["step"] == 1


@pytest.mark.usefixtures("short_backoff")
def test_a_grader_that_fails_in_an_evaluation_after_a_resume_costs_no_step(settings, tmp_path):
    (tmp_path / "down.py").write_text(
        "def f(completions, trainer_state, **_):\n    return [1 / (trainer_state.global_step < 3)]\n"
    )
    settings |= {"eval.reward_fn": f"{tmp_path}/down.py:f"}
    train_here(settings)
    last = train_here(settings | {"train.steps": 3})[-1]
    assert (last["step"], last["eval/scored"], last["eval/pass@1"]) == (3, 0, 0) and "eval/mean" not in last


def test_a_best_metric_that_does_not_exist_is_refused_before_training(settings, tmp_path):
    with pytest.raises(megarl.UserError, match=r"eval/maen is not among step 0's metrics.*eval/mean"):
        train_here(settings | {"checkpoint.best": "eval/maen"})


@pytest.mark.parametrize("changed", ["the reward", "the data"])
def test_the_best_model_is_not_compared_with_scores_that_were_measured_otherwise(settings, tmp_path, changed):
    (tmp_path / "flat.py").write_text("def f(response, row):\n    return row['answer']\n")
    settings |= {"eval.reward_fn": f"{tmp_path}/flat.py:f", "checkpoint.best": "eval/mean", "train.steps": 1}
    train_here(settings)
    if changed == "the reward":
        (tmp_path / "flat.py").write_text("def f(response, row):\n    return 0\n")
    else:
        write_jsonl(settings["data.eval"], [{"prompt": "q", "answer": 0}])
    train_here(settings | {"train.steps": 2})
    now, then = (
        json.loads((tmp_path / f"run/{each}/best.json").read_text()) for each in ("best", "previous/1/best")
    )
    assert (now["step"], now["value"], then["step"], then["value"]) == (2, 0, 0, 1)


def test_files_of_one_name_are_two_sources_and_a_subset_takes_both_alike(settings, tmp_path):
    for name, rows in (("gsm", 200), ("math", 4)):
        (tmp_path / name).mkdir()
        write_jsonl(tmp_path / name / "test.jsonl", [{"prompt": f"q{n}"} for n in range(rows)])
    settings |= {"data.eval": f"[{tmp_path}/gsm/test.jsonl,{tmp_path}/math/test.jsonl]", "train.steps": 0}
    (metrics,) = train_here(settings | {"eval.max_prompts": 10})
    assert [metrics[f"eval/{each}prompts"] for each in ("", "source/gsm/test/", "source/math/test/")] == [
        10,
        6,
        4,
    ]
