"""Agents train real models."""

import csv
import json
import os

import pytest
import torch

import megarl
from megarl.cli.main import main
from tests.support import oracle
from tests.support.forking import run_ranks
from tests.support.running import (
    FORKED_SGLANG,
    ROOT,
    overrides,
    read_metrics,
    small_job,
    train_here,
    write_jsonl,
)
from tests.support.stale import (
    assert_each_prompt_is_trained_once_and_in_time,
    assert_like_transformers,
    rollout_files,
    saved_rows,
)

PROGRAMS = ROOT / "tests/support/agent_programs"
slow = pytest.mark.slow


def agent_job(model, folder, name, **changes):
    settings = dict(
        agent__fn=f"{PROGRAMS}/{name}",
        reward__fn="null",
        data__shuffle=False,
        rollout__prompts_per_step=2,
        rollout__save=True,
        rollout__stop_on_gap=True,
        rollout__max_logprob_gap=1e-4,
    )
    return small_job(model, folder, **settings | changes)


def test_one_task_as_an_environment_and_as_an_agent_gives_the_same_samples_and_update(models, tmp_path):
    """Its six prompts go through all three interfaces, streaming and not."""
    size = dict(rollout__prompts_per_step=6, rollout__group_size=2, train__steps=1)
    as_agent = agent_job(models["llama"], tmp_path / "agent", "on_sdks.py:three_turns", **size)
    as_env = agent_job(models["llama"], tmp_path / "env", "null", **size)
    as_env |= {"agent.fn": "null", "env.cls": f"{PROGRAMS}/on_sdks.py:ThreeTurns"}
    (ours,), (theirs,) = train_here(as_agent, "agent"), train_here(as_env, "stepwise")
    rows = [saved_rows(each["run.dir"])[1] for each in (as_agent, as_env)]
    for row, expected in zip(*rows, strict=True):
        assert row.pop("rollout_logprobs") == pytest.approx(expected.pop("rollout_logprobs"), abs=1e-5)
        assert row == expected
    assert ours["rollout/turns"] == 3 and ours["actor/grad_norm"] == theirs["actor/grad_norm"] > 0
    weights = [oracle.read_tensors(each["run.dir"] / "hf") for each in (as_agent, as_env)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def calls_apart(rows):
    """A row for each call, which ends with that call's last token."""
    for row in rows:
        trained = [label != -100 for label in row["labels"]] + [False]
        for end in [place + 1 for place, each in enumerate(trained) if each and not trained[place + 1]]:
            start = max(place + 1 for place in range(end) if not trained[place])
            call = {name: value[:end] if isinstance(value, list) else value for name, value in row.items()}
            yield call | {"labels": [-100] * start + call["labels"][start:]}


@pytest.mark.slow
def test_the_gradient_of_branches_is_that_of_each_call_apart_at_tp2_pp2(models, tmp_path):
    layout = dict(parallel__tp=2, parallel__pp=2, train__steps=1)
    settings = agent_job(models["llama"], tmp_path, "on_sdks.py:branching", **layout)
    run_ranks(4, "tests.support.recording_recipe", "agent", *overrides(settings))
    calls = list(calls_apart(saved_rows(tmp_path / "run")[1]))
    assert len(calls) == 2 * 4 * 6
    paths = oracle.write_rollouts(tmp_path / "apart", calls)
    trace = oracle.train(models["llama"], paths, temperature=0.8, lr=0.01, eps=0.001)
    for rank in range(4):
        (gradient,) = torch.load(tmp_path / f"run/gradients-{rank}.pt")
        assert oracle.worst_error(gradient, trace.gradients[0]) < (1e-5, "")
    assert oracle.worst_error(oracle.read_trained(tmp_path / "run/hf"), trace.weights) < (1e-5, "")
    with (tmp_path / "run/trajectories/train_000001.csv").open(newline="", encoding="utf-8-sig") as file:
        for episode in csv.DictReader(file):
            turns = [each["turn"] for each in json.loads(episode["messages"]) if "turn" in each]
            assert sorted(turns) == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize(
    ("kind", "ranks", "changes"),
    [
        ("llama", 1, dict(rollout__engine="sglang")),
        ("qwen3_5", 1, {}),
        ("llama", 2, dict(rollout__ranks=1)),
    ],
)
@pytest.mark.slow
def test_branches_train_with_staleness(models, tmp_path, kind, ranks, changes):
    changes |= dict(rollout__max_staleness=2, train__steps=5)
    settings = agent_job(models[kind], tmp_path, "on_sdks.py:branching", **changes)
    settings["data.eval"] = write_jsonl(tmp_path / "eval.jsonl", [{"prompt": "q"}])
    run_ranks(
        ranks, "megarl.recipes.agent", *overrides(settings), "eval.every=2", env=os.environ | FORKED_SGLANG
    )
    assert_each_prompt_is_trained_once_and_in_time(tmp_path / "run", staleness=2, per_step=2, steps=5)
    assert_like_transformers(models[kind], tmp_path / "run")
    assert read_metrics(tmp_path / "run")[2]["eval/scored"] == 1


def test_a_reward_grades_an_agent_and_a_critic_learns_from_it_while_groups_are_filtered(models, tmp_path):
    changes = dict(algorithm__estimator="gae", critic__lr=0.01, rollout__filter_groups=True, train__steps=3)
    settings = agent_job(models["llama"], tmp_path, "functions.py:returning", **changes)
    rows = [{"prompt": f"q{n}", "result": "the same" if n % 3 == 0 else None} for n in range(24)]
    settings |= {
        "reward.fn": f"{tmp_path}/reward.py:reward",
        "data.train": write_jsonl(tmp_path / "rows.jsonl", rows),
    }
    metrics = train_here(settings, "agent")
    assert [step["rollout/dropped/equal_scores"] for step in metrics] == [1, 1, 1]
    trace = oracle.train(models["llama"], rollout_files(tmp_path / "run"), 0.8, 0.01, 0.001, estimator="gae")
    assert oracle.worst_error(oracle.read_trained(tmp_path / "run/hf"), trace.weights) < (1e-5, "")


def test_check_plays_one_episode(models, tmp_path, capsys):
    settings = agent_job(models["llama"], tmp_path, "on_sdks.py:branching")
    assert main(["check", "agent", "--gpus", "0", *overrides(settings)]) == 0
    output = " ".join(capsys.readouterr().out.split())
    assert "first request as the model sees it" in output and "| u:say " in output
    assert "calls: 6; ending: finished" in output and "score: " in output


def test_check_shows_why_an_agent_fails(models, tmp_path, capsys):
    settings = agent_job(models["llama"], tmp_path, "functions.py:misbehaving")
    assert main(["check", "agent", "--gpus", "0", *overrides(settings)]) == 2
    output = capsys.readouterr()
    assert "failed before any reply" in output.err and "KeyError: 'does'" in output.err


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(env__cls="doors"), r"set env\.cls or agent\.fn, not both"),
        (dict(agent__command="true"), r"set agent\.fn or agent\.command, not both"),
        (dict(env__max_turns=3), r"set agent\.max_calls"),
        (dict(agent__pass_env="[OPENAI_API_KEY]"), "each episode's own"),
    ],
)
def test_settings_that_contradict_an_agent_are_refused(models, tmp_path, changes, message):
    with pytest.raises(megarl.UserError, match=message):
        megarl.load_config(
            overrides(agent_job(models["llama"], tmp_path, "functions.py:returning", **changes))
        )


def test_check_fails_for_an_agent_that_catches_a_refusal(models, tmp_path, capsys):
    settings = agent_job(models["llama"], tmp_path, "functions.py:with_a_grader")
    write_jsonl(settings["data.train"], [{"prompt": "q", "catches": True, "request": {"logprobs": True}}])
    assert main(["check", "agent", "--gpus", "0", *overrides(settings)]) == 2
    assert "logprobs is not supported" in capsys.readouterr().err
