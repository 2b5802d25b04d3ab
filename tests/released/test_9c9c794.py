"""The checkpoints and rollouts that 9c9c794 stored still open, and give the weights that they gave then.

Numbers are compared on replayed rollouts only, as another processor may sample other text.
"""

import json
import shutil
from itertools import takewhile
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch
import yaml
from safetensors.torch import load_file

import megarl
from megarl.cli.main import main
from megarl.config.keys import walk
from megarl.recipes.grpo.__main__ import train
from tests.support import oracle
from tests.support.running import read_metrics
from tests.support.stale import saved_rows

PINNED = Path(__file__).with_name("9c9c794")
RESULTS = PINNED / "results"
MADE_IN = "/tmp/9c9c794"  # which the resolved configurations name
OPTIONAL_COLUMNS = {
    "lora": set(),
    "stale": {"weight_versions", "kept_tokens", "routed_experts"},
    "taught": {"weight_versions", "teacher_logprobs", "routed_experts"},
}
REQUIRED_COLUMNS = {
    "group_id",
    "episode_id",
    "first_turn",
    "input_ids",
    "labels",
    "rollout_logprobs",
    "rewards",
}
COMPARED_METRICS = [
    "actor/entropy",
    "actor/grad_norm",
    "actor/importance_weight",
    "actor/kl",
    "actor/loss",
    "reward/mean",
    "rollout/staleness_mean",
    "teacher/kl",
]


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A copy of the user's files, as the working directory."""
    folder = shutil.copytree(PINNED, tmp_path / "project", ignore=shutil.ignore_patterns("results"))
    monkeypatch.chdir(folder)
    return folder


def run_as_resolved(name, *changes):
    """On one rank, under the configuration that the run `name` stored."""
    text = (RESULTS / name / "config.yaml").read_text()
    Path("resolved.yaml").write_text(text.replace(MADE_IN, str(Path.cwd())))
    train(megarl.load_config(["resolved.yaml", "run.dir=run", "parallel.ep=1", *changes]))


def replay(name, *changes):
    run_as_resolved(name, f"rollout.replay={RESULTS / name / 'rollouts'}", *changes)


def assert_trained_alike(name, first_step):
    """A few steps leave a model near its start, so the change of each tensor is compared too."""
    if name == "lora":  # `B` starts at zero, so it is its own change
        now, then = oracle.read_tensors("run/adapter"), oracle.read_tensors(RESULTS / "lora/adapter")
        assert oracle.worst_error(now, then) < (1e-4, "")
    else:
        start, then = oracle.read_tensors(PINNED / "model"), load_file(RESULTS / name / "model.safetensors")
        now = oracle.read_tensors("run/hf")
        changes = [{tensor: weights[tensor] - start[tensor] for tensor in weights} for weights in (now, then)]
        assert oracle.worst_error(*changes) < (1e-3, "")
        assert oracle.worst_error(now, then) < (1e-5, "")
    for ours, theirs in zip(read_metrics("run"), read_metrics(RESULTS / name)[first_step - 1 :], strict=True):
        wanted = {metric: theirs[metric] for metric in COMPARED_METRICS if metric in theirs}
        assert {metric: ours[metric] for metric in wanted} == pytest.approx(wanted, rel=1e-4, abs=1e-5)


def prompts_by_group(rows_by_step, first_step):
    """The tokens before each group's first reply. They follow from its row alone."""
    prompts = {}
    for step, rows in rows_by_step.items():
        for row in rows if step >= first_step else ():
            context = len(list(takewhile(lambda label: label == -100, row["labels"])))
            prompts.setdefault(row["group_id"], row["input_ids"][: context + 1])
    return prompts


@pytest.mark.parametrize("name", OPTIONAL_COLUMNS)
def test_saved_rollouts_replay_with_their_optional_columns_and_are_saved_again_whole(project, name):
    replay(name)
    assert_trained_alike(name, first_step=1)
    for path in (RESULTS / name / "rollouts").iterdir():
        then, now = pq.read_table(path), pq.read_table(project / "run/rollouts" / path.name)
        assert set(then.column_names) == REQUIRED_COLUMNS | OPTIONAL_COLUMNS[name]
        assert now.select(then.column_names).to_pylist() == then.to_pylist()


@pytest.mark.parametrize("optimizer_offload", [False, True])
@pytest.mark.parametrize("name", ["lora", "stale"])
def test_a_checkpoint_resumes_with_its_adam_state(project, capsys, name, optimizer_offload):
    shutil.copytree(RESULTS / name / "checkpoints", project / "run/checkpoints")
    without_prompts = ["data.sampler=null", "run.allow_changes=[data.train,data.sampler]"]
    replay(name, *without_prompts, f"train.optimizer_offload={optimizer_offload}")
    assert "Resuming after step 2" in capsys.readouterr().out
    assert_trained_alike(name, first_step=3)


def test_the_lora_checkpoint_resumes_under_the_same_command_and_the_engine_gets_its_adapter(project):
    shutil.copytree(RESULTS / "lora/checkpoints", project / "run/checkpoints")
    train(megarl.load_config(["common.yaml", "lora.yaml", "run.dir=run"]))
    (step,) = read_metrics("run")
    assert step["step"] == 3 and step["rollout/logprob_gap"] < 1e-4 and step["actor/kl"] > 1e-4
    assert prompts_by_group(saved_rows(project / "run"), 1) == prompts_by_group(
        saved_rows(RESULTS / "lora"), 3
    )
    changes = map(json.loads, (project / "run/changes.jsonl").read_text().splitlines())
    assert {each["key"]: (each["from"], each["to"]) for each in changes}.items() >= {
        ("env.on_error", ("drop", "floor")),
        ("env.on_limit", ("keep", "floor")),
    }


def test_the_prompts_in_flight_are_played_on_resume_and_none_is_trained_twice(project):
    checkpoint = shutil.copytree(RESULTS / "stale/checkpoints", project / "run/checkpoints") / "step_000002"
    in_flight = json.loads((checkpoint / "state.json").read_text())["parts"]["rollouts"]["in_flight"]
    plugins = project / "plugins.py"
    plugins.write_text(plugins.read_text().replace("1.5", "0.0"))  # no episode need be slow any more
    train(megarl.load_config(["common.yaml", "stale.yaml", "run.dir=run"]))
    now = prompts_by_group(saved_rows(project / "run"), 1)
    assert in_flight == [3, 4] and sorted(now) == [3, 4, 6, 7, 8, 9]
    assert now == prompts_by_group(saved_rows(RESULTS / "stale"), 3)
    assert [step["step"] for step in read_metrics("run")] == [3, 4, 5]
    assert all(step["rollout/logprob_gap"] < 1e-4 for step in read_metrics("run"))


def test_the_lora_checkpoint_exports_its_adapter_and_the_merged_model(tmp_path):
    assert (
        main(["export", str(RESULTS / "lora"), str(tmp_path / "out"), "--base", str(PINNED / "model")]) == 0
    )
    adapter, merged = (load_file(RESULTS / f"lora/exported{part}.safetensors") for part in ("_adapter", ""))
    torch.testing.assert_close(oracle.read_tensors(tmp_path / "out/adapter"), adapter, rtol=0, atol=0)
    torch.testing.assert_close(oracle.read_tensors(tmp_path / "out"), merged, rtol=0, atol=1e-6)


def test_a_run_starts_from_the_stored_adapter(project):
    replay("lora", f"lora.path={RESULTS / 'lora/adapter'}", "train.steps=1", "train.lr=0")
    then = oracle.read_tensors(RESULTS / "lora/adapter")
    torch.testing.assert_close(oracle.read_tensors("run/adapter"), then, rtol=0, atol=0)


@pytest.mark.parametrize("name", OPTIONAL_COLUMNS)
def test_every_key_keeps_the_value_that_the_resolved_configuration_gave_it(name):
    path = RESULTS / name / "config.yaml"
    now = {key: value for key, _, value in walk(megarl.load_config([str(path)]))}
    sections = yaml.safe_load(path.read_text())
    then = {f"{section}.{key}": value for section, keys in sections.items() for key, value in keys.items()}
    assert len(then) > 130 and {key: now[key] for key in then} == then
