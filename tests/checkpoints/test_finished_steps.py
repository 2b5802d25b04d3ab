"""However a run ends, its finished steps are saved if their weights are intact."""

import errno
import json
import os

import pytest

import megarl
from megarl.cli.main import main
from megarl.errors import RunError
from megarl.trainer.rollouts import GeneratedRollouts
from tests.support.forking import run_ranks
from tests.support.running import outcome, overrides, small_job, train_here, write_jsonl

LOSS = """
import os, pathlib
def loss(tokens, config):
    metrics = pathlib.Path(__file__).with_name("run") / "metrics.jsonl"
    is_late = metrics.exists() and metrics.read_text().count("actor/loss") >= 2
    fault = os.environ.get("FAULT") if is_late else None
    if fault == "raise" and os.environ.get("RANK", "1") == "1":
        raise ValueError("its own fault")
    return -tokens.advantages * tokens.logprobs * (float("nan") if fault == "nan" else 1)
"""


@pytest.fixture
def settings(models, tmp_path):
    (tmp_path / "loss.py").write_text(LOSS)
    return small_job(models["llama"], tmp_path, algorithm__loss=f"{tmp_path}/loss.py:loss", train__steps=3)


def saved_steps(settings):
    return [
        json.loads(path.read_text())["step"] for path in settings["run.dir"].glob("checkpoints/*/state.json")
    ]


@pytest.mark.parametrize(("fault", "error"), [("raise", ValueError), ("nan", RunError)])
def test_a_failing_update_costs_only_its_own_step(settings, tmp_path, monkeypatch, fault, error):
    settings["train.max_skipped_updates"] = 0
    with monkeypatch.context() as patch, pytest.raises(error):
        patch.setenv("FAULT", fault)
        train_here(settings)
    assert saved_steps(settings) == [2]
    train_here(settings)
    train_here(settings | {"run.dir": tmp_path / "whole"})
    assert outcome(tmp_path / "run") == outcome(tmp_path / "whole")


def test_a_rank_that_fails_while_the_other_waits_in_a_collective_has_both_save(settings):
    result = run_ranks(
        2, "megarl.recipes.grpo", *overrides(settings), status=1, env=os.environ | {"FAULT": "raise"}
    )
    assert "its own fault" in result.stderr and saved_steps(settings) == [2]


def test_the_last_step_is_saved_before_its_evaluation_which_a_resume_makes_up_for(
    settings, tmp_path, monkeypatch
):
    settings["data.eval"] = write_jsonl(tmp_path / "eval.jsonl", [{"prompt": "q"}])
    evaluate, saved = GeneratedRollouts.evaluate, []

    def interrupted(rollouts, step):
        if step:
            saved.extend(saved_steps(settings))
            raise KeyboardInterrupt
        return evaluate(rollouts, step)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(GeneratedRollouts, "evaluate", interrupted)
        train_here(settings)
    assert saved == [3]
    train_here(settings)
    train_here(settings | {"run.dir": tmp_path / "whole"})
    assert outcome(tmp_path / "run") == outcome(tmp_path / "whole")


def test_an_export_to_a_full_disk_is_one_message_and_leaves_nothing(settings, tmp_path, monkeypatch, capsys):
    def full(*arguments, **options):
        raise OSError(errno.ENOSPC, "No space left on device")

    train_here(settings | {"train.steps": 1})
    monkeypatch.setattr(megarl.resharding.export, "save_file", full)
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "models/out")]) == 1
    assert "the disk is full" in capsys.readouterr().err and not list((tmp_path / "models").iterdir())
