"""Resuming is strict, and `run.allow_changes` is its door."""

import json
import shutil

import pytest

import megarl
from tests.support.running import small_job, train_here, write_jsonl


@pytest.fixture(scope="module")
def begun(models, tmp_path_factory):
    adapting = dict(
        algorithm__kl_coef=0.1, algorithm__kl_in="reward", algorithm__kl_target=1, algorithm__kl_horizon=16
    )
    settings = small_job(models["llama"], tmp_path_factory.mktemp("begun"), train__steps=1, **adapting)
    train_here(settings)
    return settings


@pytest.fixture
def settings(begun, tmp_path):
    return begun | {"run.dir": shutil.copytree(begun["run.dir"], tmp_path / "run"), "train.steps": 2}


def recorded(settings):
    return [json.loads(line) for line in (settings["run.dir"] / "changes.jsonl").read_text().splitlines()]


def test_the_refusal_gives_the_setting_that_allows_the_changes_which_then_apply_and_are_recorded(
    settings, tmp_path
):
    settings |= {"rollout.group_size": 2, "algorithm.clip_high": 0.3, "algorithm.entropy_coef": 0.01}
    settings |= {"data.train": write_jsonl(tmp_path / "new.jsonl", [{"prompt": "something new"}])}
    with pytest.raises(megarl.UserError, match=r"run\.allow_changes=") as refusal:
        train_here(settings)
    allowed = str(refusal.value).rpartition("run.allow_changes=")[2]
    train_here(settings | {"run.allow_changes": allowed})
    assert (settings["run.dir"] / "trajectories/train_000002.csv").read_text().count("something new") == 8
    changes = {change.pop("key"): change for change in recorded(settings)}
    assert changes.keys() == {
        "rollout.group_size",
        "algorithm.clip_high",
        "algorithm.entropy_coef",
        "data.train",
    }
    assert changes["rollout.group_size"] == {"step": 2, "from": 4, "to": 2}
    assert len(train_here(settings | {"train.steps": 3})) == 3  # the new checkpoint has the new values
    assert len(recorded(settings)) == 4


def test_allowing_one_key_allows_no_other_and_a_mistyped_one_is_refused(settings):
    settings |= {"rollout.group_size": 2, "algorithm.clip_high": 0.3}
    with pytest.raises(megarl.UserError, match=r"changed:\n  algorithm.clip_high: 0.2 -> 0.3\nUndo"):
        train_here(settings | {"run.allow_changes": "rollout.group_size"})
    with pytest.raises(megarl.UserError, match=r"did you mean \[rollout.group_size\]"):
        train_here(settings | {"run.allow_changes": "group_size"})


@pytest.mark.parametrize(("changes", "coef"), [({}, 0.08), ({"algorithm.kl_coef": 0.5}, 0.5)])
def test_a_changed_kl_coefficient_replaces_the_adapted_one(settings, changes, coef):
    metrics = train_here(settings | changes | {"run.allow_changes": "algorithm.kl_coef"})
    assert metrics[-1]["reward/kl_coef"] == pytest.approx(coef)


def test_a_change_is_recorded_once_though_its_first_step_is_run_again(settings):
    settings |= {"rollout.group_size": 2, "run.allow_changes": "rollout.group_size"}
    for _ in range(2):
        train_here(settings)
        shutil.rmtree(settings["run.dir"] / "checkpoints/step_000002")
    assert len(recorded(settings)) == 1


def test_an_edited_reward_file_is_recorded(begun, settings, tmp_path):
    (tmp_path / "reward.py").write_text("def reward(response, row):\n    return len(response)\n")
    train_here(settings | {"reward.fn": f"{tmp_path}/reward.py:reward"})
    assert [(each["step"], each["key"]) for each in recorded(settings)] == [(2, "the code of reward.fn")]


@pytest.mark.parametrize("name", ["solution_key", "sep_token"])
def test_an_argument_that_only_sounds_like_a_secret_may_not_change_in_silence(models, tmp_path, name):
    settings = small_job(models["llama"], tmp_path, train__steps=1)
    (tmp_path / "reward.py").write_text(f"def reward(response, row, {name}):\n    return len(response)\n")
    train_here(settings | {f"reward.args.{name}": "first"})
    assert f"{name}: first" in (tmp_path / "run/config.yaml").read_text()
    with pytest.raises(megarl.UserError, match=r"reward\.args: .*first.* -> .*second"):
        train_here(settings | {f"reward.args.{name}": "second", "train.steps": 2})
