"""Programs written against 2cbe135, and the files that it stored, give the weights that they gave then."""

import inspect
import json
import runpy
import shutil
import string
import sys
from itertools import pairwise
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch
import yaml
from safetensors.torch import load_file

import megarl
from megarl.cli.main import main
from megarl.keys import walk
from megarl.models.pretrained import Pretrained
from tests.support import oracle
from tests.support.running import read_metrics, write_jsonl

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


def run_loop(recipe, *arguments):
    runpy.run_path(f"loops/{recipe}.py")["train"](megarl.load_config([*arguments, "run.dir=run"]))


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
def test_a_copied_loop_samples_the_same_tokens_and_reaches_the_same_weights(project, recipe):
    run_loop(recipe, "common.yaml", f"{recipe}.yaml")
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
    run_loop(recipe, resolved_config(recipe, project), replay, "parallel.tp=1")
    assert_trained_alike(recipe)


@pytest.mark.parametrize("optimizer_offload", [False, True])
def test_the_checkpoint_resumes_with_its_critic_adam_states_and_kl_coefficient(
    project, capsys, optimizer_offload
):
    shutil.copytree(RESULTS / "ppo/checkpoints", project / "run/checkpoints")
    settings = ["parallel.tp=1", f"train.optimizer_offload={optimizer_offload}"]
    run_loop("ppo", resolved_config("ppo", project), *settings)
    assert "Resuming after step 2" in capsys.readouterr().out
    assert_trained_alike("ppo")
    (now,), then = read_metrics("run"), read_metrics(RESULTS / "ppo")[-1]
    for name in ("critic/loss", "critic/grad_norm", "actor/grad_norm", "reward/kl_coef"):
        assert now[name] == pytest.approx(then[name], rel=1e-4)


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_copied_loop_honours_the_keys_that_came_later(project, recipe):
    write_jsonl(project / "held_out.jsonl", [{"prompt": "q", "answer": "1", "turns": 2}])
    settings = ["common.yaml", f"{recipe}.yaml", "data.eval=held_out.jsonl", "data.train=held_out.jsonl"]
    settings += ["eval.reward_fn=exact_match", "checkpoint.best=eval/pass@1", "data.sampler=unsolved"]
    run_loop(recipe, *settings, "train.steps=0")
    assert [step["eval/scored"] for step in read_metrics("run")] == [1] and not (project / "run/hf").exists()
    run_loop(recipe, *settings, "train.steps=1", "data.weights=[2]", "env.on_limit=-1")
    state = json.loads((project / "run/checkpoints/step_000001/state.json").read_text())
    assert state["parts"]["data_sampler"]["samplers"][0]["position"] > 0
    assert (project / "run/best/best.json").is_file()


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_copied_loop_trains_on_the_kept_sets(project, recipe):
    run_loop(recipe, "common.yaml", f"{recipe}.yaml", "train.steps=1", "rollout.top_p=0.8", "rollout.top_k=5")
    rows = pq.read_table(project / "run/rollouts/step_000001.parquet").to_pylist()
    assert max(len(kept) for row in rows for kept in row["kept_tokens"]) == 5
    assert read_metrics("run")[-1]["rollout/logprob_gap"] < 1e-4


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_copied_loop_ends_turns_at_stop_strings(project, recipe):
    letters = string.ascii_uppercase
    run_loop(recipe, "common.yaml", f"{recipe}.yaml", "train.steps=1", f"rollout.stop=[{','.join(letters)}]")
    stopping = set(Pretrained("model").tokenizer.convert_tokens_to_ids(list(letters)))
    rows = pq.read_table(project / "run/rollouts/step_000001.parquet").to_pylist()
    following = [
        after for row in rows for label, after in pairwise([*row["labels"], -100]) if label in stopping
    ]
    assert set(following) == {-100}


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_copied_loop_replays_routes_and_kept_sets(project, models, recipe):
    settings = [f"model.path={models['qwen3_5_moe']}", "train.replay_routing=true", "rollout.top_k=5"]
    run_loop(recipe, "common.yaml", f"{recipe}.yaml", *settings, "train.steps=1")
    (step,) = (step for step in read_metrics("run") if step["step"] == 1)
    assert step["rollout/logprob_gap"] < 1e-4 and step["rollout/routing_mismatch"] == 0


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


def test_the_public_names_keep_their_parameters():
    for name, then in json.loads((RESULTS / "signatures.json").read_text()).items():
        owner, _, method = name.partition(".")
        target = getattr(getattr(megarl, owner), method) if method else getattr(megarl, owner)
        now = list(inspect.signature(target).parameters.values())
        assert [parameter.name for parameter in now[: len(then)]] == then, name
        assert all(added.default is not added.empty for added in now[len(then) :]), name


def test_a_copied_loop_starts_as_a_script(project, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["ppo.py", "common.yaml", "ppo.yaml", "run.dir=run", "train.steps=1"])
    monkeypatch.setattr("signal.signal", lambda *arguments: None)
    runpy.run_path("loops/ppo.py", run_name="__main__")
    assert (project / "run/status").read_text() == "finished\n"


def test_a_key_that_the_checkpoint_predates_counts_as_its_default_and_a_copied_loop_honours_the_door(project):
    shutil.copytree(RESULTS / "ppo/checkpoints", project / "run/checkpoints")
    settings = [resolved_config("ppo", project), "parallel.tp=1", "algorithm.args.scale=2"]
    with pytest.raises(megarl.UserError, match=r"algorithm.args: {} -> {'scale': 2}"):
        run_loop("ppo", *settings)
    (project / "scaled.py").write_text(
        "def loss(tokens, config):\n    return 0 * tokens.logprobs + config.args['scale']"
    )
    run_loop(
        "ppo", *settings, "algorithm.loss=scaled.py:loss", "run.allow_changes=[algorithm.args,algorithm.loss]"
    )
    assert read_metrics("run")[-1]["actor/loss"] == pytest.approx(2)
