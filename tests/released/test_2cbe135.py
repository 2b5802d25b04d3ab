"""The configurations, plug-ins and files of 2cbe135 give the weights that they gave then."""

import importlib
import json
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch
import yaml
from safetensors.torch import load_file

import megarl
from megarl.cli.main import main
from megarl.config.keys import walk
from tests.support import oracle
from tests.support.running import read_metrics

PINNED = Path(__file__).with_name("2cbe135")
RESULTS = PINNED / "results"
RECIPES = ["grpo", "ppo", "stepwise"]
MADE_IN = "/tmp/2cbe135"  # which the resolved configurations name


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A copy of the user's files, as the working directory."""
    folder = shutil.copytree(PINNED, tmp_path / "project", ignore=shutil.ignore_patterns("results"))
    monkeypatch.chdir(folder)
    return folder


def run_recipe(recipe, *arguments):
    importlib.import_module(f"megarl.recipes.{recipe}.__main__").train(
        megarl.load_config([*arguments, "run.dir=run"])
    )


def resolved_config(recipe, project):
    text = (RESULTS / recipe / "config.yaml").read_text()
    (project / "resolved.yaml").write_text(text.replace(MADE_IN, str(project)))
    return "resolved.yaml"


def assert_trained_alike(recipe):
    """The change of each tensor is compared, since three steps leave the weights near their start."""
    start, then = oracle.read_tensors(PINNED / "model"), load_file(RESULTS / recipe / "model.safetensors")
    now = oracle.read_tensors("run/hf")
    changes = [{name: weights[name] - start[name] for name in weights} for weights in (now, then)]
    assert oracle.worst_error(*changes) < (1e-3, "")
    assert oracle.worst_error(now, then) < (1e-5, "")


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_samples_the_same_tokens_and_reaches_the_same_weights(project, recipe):
    run_recipe(recipe, "common.yaml", f"{recipe}.yaml")
    assert_trained_alike(recipe)
    for path in sorted((RESULTS / recipe / "rollouts").iterdir()):
        then, now = pq.read_table(path), pq.read_table(project / "run/rollouts" / path.name)
        exact = [name for name in then.column_names if name != "rollout_logprobs"]
        assert now.schema == then.schema and now.select(exact).equals(then.select(exact))
    for now, then in zip(read_metrics("run"), read_metrics(RESULTS / recipe), strict=True):
        assert then.keys() <= now.keys()
    if recipe == "grpo":
        assert len(json.loads((project / "run/trajectories/own_3.json").read_text())[0]) == 16


@pytest.mark.parametrize("recipe", RECIPES)
def test_saved_rollouts_replay_under_the_resolved_configuration(project, recipe):
    replay = f"rollout.replay={RESULTS / recipe / 'rollouts'}"
    run_recipe(recipe, resolved_config(recipe, project), replay, "parallel.tp=1")
    assert_trained_alike(recipe)


@pytest.mark.parametrize("optimizer_offload", [False, True])
def test_the_checkpoint_resumes_with_its_critic_adam_states_and_kl_coefficient(
    project, capsys, optimizer_offload
):
    shutil.copytree(RESULTS / "ppo/checkpoints", project / "run/checkpoints")
    settings = ["parallel.tp=1", f"train.optimizer_offload={optimizer_offload}"]
    run_recipe("ppo", resolved_config("ppo", project), *settings)
    assert "Resuming after step 2" in capsys.readouterr().out
    assert_trained_alike("ppo")
    (now,), then = read_metrics("run"), read_metrics(RESULTS / "ppo")[-1]
    for name in ("critic/loss", "critic/grad_norm", "actor/grad_norm", "reward/kl_coef"):
        assert now[name] == pytest.approx(then[name], rel=1e-4)


def test_the_checkpoint_exports(tmp_path):
    assert main(["export", str(RESULTS / "ppo"), str(tmp_path / "out")]) == 0
    then = load_file(RESULTS / "ppo/exported.safetensors")
    torch.testing.assert_close(oracle.read_tensors(tmp_path / "out"), then, rtol=0, atol=0)
    assert oracle.load_model(tmp_path / "out").config.model_type == "qwen3_moe"


def test_every_key_keeps_the_value_that_the_resolved_configuration_gave_it():
    path = RESULTS / "ppo/config.yaml"
    now = {name: value for name, _, value in walk(megarl.load_config([str(path)]))}
    sections = yaml.safe_load(path.read_text())
    then = {f"{name}.{key}": value for name, keys in sections.items() for key, value in keys.items()}
    assert len(then) > 90 and {name: now[name] for name in then} == then


def test_a_key_that_the_checkpoint_predates_counts_as_its_default(project):
    shutil.copytree(RESULTS / "ppo/checkpoints", project / "run/checkpoints")
    settings = [resolved_config("ppo", project), "parallel.tp=1", "algorithm.args.scale=2"]
    with pytest.raises(megarl.UserError, match=r"algorithm.args: {} -> {'scale': 2}"):
        run_recipe("ppo", *settings)
    (project / "scaled.py").write_text(
        "def loss(tokens, config):\n    return 0 * tokens.logprobs + config.args['scale']"
    )
    run_recipe(
        "ppo", *settings, "algorithm.loss=scaled.py:loss", "run.allow_changes=[algorithm.args,algorithm.loss]"
    )
    assert read_metrics("run")[-1]["actor/loss"] == pytest.approx(2)
