"""`run.init_from`, and checkpoints in the place of a model's path."""

import hashlib
import json
import shutil

import pytest
import torch

import megarl
from megarl.cli.main import main
from tests.support import oracle
from tests.support.forking import run_ranks
from tests.support.running import outcome, overrides, read_metrics, small_job, train_here


def fingerprints(folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    return {path: (hashlib.sha256(path.read_bytes()).digest(), path.stat().st_mtime_ns) for path in files}


@pytest.fixture(scope="module")
def parent(models, tmp_path_factory):
    changes = dict(train__steps=3, checkpoint__every=1, checkpoint__keep=3, algorithm__kl_coef=0.1)
    settings = small_job(models["llama"], tmp_path_factory.mktemp("parent"), **changes)
    train_here(settings)
    return settings


def checkpoint(settings, step):
    return settings["run.dir"] / f"checkpoints/step_{step:06}"


def test_a_branch_without_changes_ends_as_its_parent_which_it_only_reads(parent, tmp_path):
    before, branch = (
        fingerprints(parent["run.dir"]),
        parent | {"run.dir": tmp_path, "run.init_from": checkpoint(parent, 1)},
    )
    train_here(branch | {"train.steps": 2})
    train_here(branch)  # which resumes from its own checkpoint
    (metrics, files), (parents_metrics, parents_files) = outcome(tmp_path), outcome(parent["run.dir"])
    assert metrics == parents_metrics[1:] and ".safetensors" in " ".join(files)
    assert files == {name: digest for name, digest in parents_files.items() if "000001" not in name}
    assert fingerprints(parent["run.dir"]) == before


def test_a_branch_records_its_changes_and_may_start_from_a_runs_newest_checkpoint(parent, tmp_path):
    changes = {"run.init_from": parent["run.dir"], "train.steps": 4, "algorithm.loss": "dppo"}
    assert [step["step"] for step in train_here(parent | changes | {"run.dir": tmp_path})] == [4]
    recorded = map(json.loads, (tmp_path / "changes.jsonl").read_text().splitlines())
    assert {"step": 4, "key": "algorithm.loss", "from": "clipped", "to": "dppo"} in list(recorded)


def test_what_cannot_be_branched_is_refused(parent, models, tmp_path):
    branch = parent | {"run.dir": tmp_path / "run", "run.init_from": checkpoint(parent, 2)}
    for changes, message in [
        ({"run.init_from": tmp_path}, "there is no checkpoint in"),
        ({"model.path": models["qwen3"]}, "the model's model_type"),
        ({"lora.rank": 2}, "lora.rank"),
        ({"train.steps": 1}, "is beyond train.steps"),
        ({"run.dir": parent["run.dir"]}, "is inside run.dir"),
        ({"run.dir": shutil.copytree(parent["run.dir"], tmp_path / "other")}, "began without run.init_from"),
    ]:
        with pytest.raises(megarl.UserError, match=message):
            train_here(branch | changes)


def test_a_checkpoint_is_a_model_and_a_teacher_even_after_it_was_pruned(parent, tmp_path):
    saved = shutil.copytree(checkpoint(parent, 3), tmp_path / "checkpoints/step_000003")
    runs = {
        name: small_job(path, tmp_path / name, teacher__path=path, algorithm__kl_coef=0.1)
        for name, path in (("direct", saved), ("exported", parent["run.dir"] / "hf"))
    }
    assert main(["check", "grpo", *overrides(runs["direct"]), "--gpus", "0"]) == 0
    assert not runs["direct"]["run.dir"].exists()
    train_here(runs["direct"] | {"train.steps": 1})
    shutil.rmtree(saved)
    assert main(["check", "grpo", *overrides(runs["direct"]), "--gpus", "0"]) == 0
    for settings in runs.values():
        train_here(settings)
    assert outcome(runs["direct"]["run.dir"]) == outcome(runs["exported"]["run.dir"])
    with pytest.raises(megarl.UserError, match="is a run's folder; name"):
        train_here(small_job(parent["run.dir"], tmp_path / "wrong"))


@pytest.mark.slow
def test_an_adapters_checkpoint_is_an_adapter_and_a_merged_model(models, tmp_path):
    train_here(first := small_job(models["llama"], tmp_path / "first", lora__rank=2))
    starts = {
        "adapter": dict(lora__path=first["run.dir"] / "adapter"),
        "adapters_checkpoint": dict(lora__path=checkpoint(first, 2)),
        "merged": dict(model__path=first["run.dir"] / "hf"),
        "merged_checkpoint": dict(model__path=checkpoint(first, 2)),
    }
    for name, changes in starts.items():
        run_ranks(
            2, "megarl.recipes.grpo", *overrides(small_job(models["llama"], tmp_path / name, **changes))
        )
    weights = [oracle.read_tensors(tmp_path / name / "run/hf") for name in starts]
    torch.testing.assert_close(weights[::2], weights[1::2])
    assert read_metrics(tmp_path / "merged_checkpoint/run")[-1]["actor/grad_norm"] > 0
