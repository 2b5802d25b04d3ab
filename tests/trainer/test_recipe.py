"""The GRPO recipe as a user meets it."""

import csv
import json
import re
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoTokenizer

import megarl
from megarl.checkpoints.run_folder import RunFolder
from megarl.cli.main import main
from megarl.engines.local.engine import LocalEngine
from megarl.errors import RunError
from megarl.models.pretrained import Pretrained
from megarl.recipes.grpo.__main__ import train
from tests.support import oracle
from tests.support.running import overrides, read_metrics, run, small_job, torchrun, train_here
from tests.support.tiny import END, EOS, TEMPLATE, VOCAB

RECIPE = ["-m", "megarl.recipes.grpo"]


@pytest.fixture(scope="module")
def job(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("recipe")
    settings = small_job(models["qwen2"], folder, rollout__save=True, data__eval=folder / "prompts.jsonl")
    train_here(settings)
    return settings


def same_weights(first, second):
    torch.testing.assert_close(
        oracle.read_tensors(first / "hf"), oracle.read_tensors(second / "hf"), rtol=0, atol=0
    )


def test_metrics_have_the_promised_keys_and_reach_tensorboard(job):
    before, first, last = read_metrics(job["run.dir"])
    assert [before["step"], first["step"], last["step"]] == [0, 1, 2]
    promised = "reward/mean actor/loss actor/grad_norm actor/entropy rollout/logprob_gap"
    promised += " tokens/total tokens/computed time/step time/rollout time/train time/sync"
    assert set(promised.split()) <= first.keys()
    assert ["eval/mean" in step for step in (before, first, last)] == [True, False, True]
    assert last["rollout/logprob_gap"] < 1e-5
    events = EventAccumulator(str(job["run.dir"] / "tensorboard")).Reload().Scalars("reward/mean")
    assert [event.value for event in events] == pytest.approx([first["reward/mean"], last["reward/mean"]])
    assert (job["run.dir"] / "status").read_text().strip() == "finished"


def test_trajectories_are_the_saved_samples_as_text(job):
    rows = pq.read_table(job["run.dir"] / "rollouts/step_000002.parquet").to_pylist()
    with (job["run.dir"] / "trajectories/train_000002.csv").open(newline="", encoding="utf-8-sig") as file:
        episodes = list(csv.DictReader(file))
    assert len(rows) == 16
    for row, episode in zip(rows, episodes, strict=True):
        assert (row["episode_id"], row["first_turn"]) == (int(episode["episode_id"]), 0)
        assert sum(row["rewards"]) == pytest.approx(float(episode["reward"]))
        assert episode["prompt"].startswith("say ")


def test_the_exported_model_loads_without_padding_and_is_what_transformers_would_have_trained(job):
    folder = job["run.dir"] / "hf"
    expected = oracle.train(
        job["model.path"], sorted((job["run.dir"] / "rollouts").iterdir()), 0.8, 0.01, 0.001
    )
    assert oracle.worst_error(oracle.read_tensors(folder), expected.weights) < (1e-5, "")
    model = oracle.load_model(folder)
    assert model.lm_head.weight.shape[0] == VOCAB
    assert model.generation_config.eos_token_id == [EOS, END]
    assert AutoTokenizer.from_pretrained(folder).chat_template == TEMPLATE


def test_the_resolved_configuration_reruns_to_the_same_bits(job, tmp_path):
    assert "auto" not in (job["run.dir"] / "config.yaml").read_text()
    assert json.loads((job["run.dir"] / "versions.json").read_text())["torch"] in torch.__version__
    train(megarl.load_config([str(job["run.dir"] / "config.yaml"), f"run.dir={tmp_path}"]))
    same_weights(tmp_path, job["run.dir"])


def test_replay_needs_only_the_model_and_ends_with_the_same_weights(job, tmp_path):
    kept = {key: job[key] for key in ("model.path", "train.steps", "train.lr", "train.eps")}
    train_here(kept | {"run.dir": tmp_path, "rollout.replay": job["run.dir"] / "rollouts"})
    same_weights(tmp_path, job["run.dir"])


def test_parquet_prompts_as_message_lists_give_the_same_run(job, tmp_path):
    rows = [json.loads(line) for line in job["data.train"].read_text().splitlines()]
    table = pa.Table.from_pylist([{"chat": [{"role": "user", "content": row["prompt"]}]} for row in rows])
    pq.write_table(table, tmp_path / "prompts.parquet")
    changes = {"data.train": tmp_path / "*.parquet", "data.prompt_key": "chat", "data.eval": "null"}
    train_here(job | changes | {"run.dir": tmp_path / "run"})
    same_weights(tmp_path / "run", job["run.dir"])


@pytest.mark.slow
def test_two_ranks_sample_the_same_episodes_and_learn_the_same(job, tmp_path):
    run([*torchrun(2), *RECIPE, *overrides(job | {"run.dir": tmp_path})])
    for name in ("step_000001.parquet", "step_000002.parquet"):
        two, one = (pq.read_table(folder / "rollouts" / name) for folder in (tmp_path, job["run.dir"]))
        assert two["labels"] == one["labels"]
    two, one = (oracle.read_tensors(folder / "hf") for folder in (tmp_path, job["run.dir"]))
    assert oracle.worst_error(two, one) < (1e-5, "")


def test_without_checkpoints_a_second_run_in_a_folder_keeps_the_first(models, tmp_path):
    settings = small_job(models["llama"], tmp_path, train__steps=1, checkpoint__every=0)
    first = train_here(settings)
    train_here(settings | {"run.seed": 1})
    assert read_metrics(tmp_path / "run/previous/1") == first != read_metrics(tmp_path / "run")
    with pytest.raises(megarl.UserError, match=r"model\.path is an output of the earlier run"):
        train_here(settings | {"model.path": tmp_path / "run/hf"})
    with RunFolder(tmp_path / "run").locked(), pytest.raises(megarl.UserError, match="another job"):
        train_here(settings)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(data__train="absent.jsonl"), "data.train: no such file"),
        (dict(data__eval="absent.jsonl"), "data.eval: no such file"),
        (dict(data__prompt_key="absent"), "prompts.jsonl, line 1"),
        (dict(reward__fn="absent.py:f"), "reward.fn: no such file"),
        (dict(reward__fn="json:absent"), "has no function or class 'absent'"),
        (dict(reward__fn="absent"), "expected .*file.py:name"),
        (dict(parallel__tp=2), "these layouts work: tp=1 pp=1"),
        (dict(rollout__tp=2), "local engine"),
        (dict(rollout__group_size=1), "group_size must be 2 or more"),
        (dict(rollout__max_new_tokens=256), "no room in 256 tokens"),
        (dict(rollout__engine="sglang", rollout__sglang_python="absent"), "no such interpreter"),
        (dict(rollout__replay="absent"), "rollout.replay: no such file"),
        (dict(model__layers="te"), "needs Transformer Engine"),
        (dict(algorithm__estimator="gpro"), "algorithm.estimator"),
        (dict(algorithm__loss="absent"), "algorithm.loss"),
    ],
)
def test_mistakes_are_refused_before_any_weights_load(models, tmp_path, monkeypatch, changes, message):
    monkeypatch.delattr(Pretrained, "load")
    with pytest.raises(megarl.UserError, match=message):
        train_here(small_job(models["llama"], tmp_path, **changes))
    assert not (tmp_path / "run/status").exists()


def test_a_mistake_exits_with_status_2_and_one_line():
    result = run([sys.executable, *RECIPE, "train.step=3"], status=2)
    assert result.stderr == "error: unknown key train.step; did you mean train.steps?\n"


@pytest.mark.slow
def test_under_torchrun_a_mistake_that_one_rank_finds_is_said_once(models, tmp_path):
    settings = small_job(models["llama"], tmp_path, data__prompt_key="absent")
    errors = run([*torchrun(2), *RECIPE, *overrides(settings)], status=1).stderr
    assert errors.count("error: ") == 1 and "megarl/" not in errors


def test_a_stale_engine_stops_the_run_with_the_steps_before_saved_unless_that_is_turned_off(
    models, tmp_path, monkeypatch, capsys
):
    load = LocalEngine.load
    monkeypatch.setattr(
        LocalEngine, "load", lambda self, weights, version: version > 0 or load(self, weights, 0)
    )
    settings = small_job(models["llama"], tmp_path, train__steps=3)
    with pytest.raises(RunError, match=r"at step 2 the engine's logprobs differ.*`megarl compare`"):
        train_here(settings)
    train_here(settings | {"run.dir": tmp_path / "one step", "train.steps": 1})
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "saved/hf")]) == 0
    same_weights(tmp_path / "saved", tmp_path / "one step")
    assert len(train_here(settings | {"run.dir": tmp_path / "on", "rollout.stop_on_gap": False})) == 3
    assert re.findall(r"warning: at step (\d) the engine's.*`megarl compare`", capsys.readouterr().out) == [
        "2",
        "3",
    ]
