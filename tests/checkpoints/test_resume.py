import builtins
import contextlib
import errno
import gc
import io
import json
import os
import pickle
import shutil
from itertools import count

import pytest
import torch
import transformers

import megarl
from megarl.checkpoints import folders
from megarl.checkpoints.parts import Parts
from megarl.checkpoints.resuming import Snapshot
from megarl.cli.main import main
from megarl.config.train import TrainConfig
from megarl.trainer.run import trainer_of
from megarl.workers.optimizer import learning_rate
from tests.support import oracle
from tests.support.running import outcome, small_job, train_here, write_jsonl
from tests.support.tiny import TEMPLATE, make_model


@pytest.fixture(scope="module")
def whole(models, tmp_path_factory):
    """Two epochs in bf16, with a reference model, a schedule, dropped groups and every checkpoint kept."""
    folder = tmp_path_factory.mktemp("whole")
    (folder / "loss.py").write_text(
        "import torch\ndef loss(t, config):\n    return -t.advantages * t.logprobs * torch.rand(())\n"
    )
    changes = dict(
        train__schedule="linear",
        train__warmup_steps=2,
        algorithm__kl_coef=0.1,
        model__dtype="bfloat16",
        algorithm__loss=f"{folder}/loss.py:loss",
    )
    settings = small_job(
        models["llama"], folder, train__steps=4, checkpoint__every=1, checkpoint__keep=9, **changes
    )
    write_jsonl(
        settings["data.train"],
        [{"prompt": "far too long " * 30}] + [{"prompt": f"say {n}"} for n in range(8)],
    )
    train_here(settings)
    return settings


def copy_of(whole, folder, up_to=4):
    shutil.copytree(whole["run.dir"], folder / "run")
    for later in range(up_to + 1, 5):
        shutil.rmtree(folder / f"run/checkpoints/step_{later:06}")
    return whole | {"run.dir": folder / "run"}


def assert_same_weights(first, second):
    torch.testing.assert_close(oracle.read_tensors(first), oracle.read_tensors(second), rtol=0, atol=0)


@pytest.mark.parametrize("step", [1, 2, 3, 4])
def test_resuming_at_any_step_gives_the_same_prompts_rates_engine_and_reference(
    whole, tmp_path, step, capsys
):
    settings = copy_of(whole, tmp_path, step)
    with (tmp_path / "run/metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "half a li')
    assert [row["actor/lr"] for row in train_here(settings)] == [0.005, 0.01, 0.01, 0.005]
    assert f"Resuming after step {step}" in capsys.readouterr().out
    assert outcome(tmp_path / "run") == outcome(whole["run.dir"])


def test_a_checkpoint_resumes_with_the_optimizer_on_the_host(whole, tmp_path):
    train_here(copy_of(whole, tmp_path, 2) | {"train.optimizer_offload": True})
    shutil.rmtree(tmp_path / "run/checkpoints/step_000004")
    train_here(whole | {"run.dir": tmp_path / "run"})
    assert outcome(tmp_path / "run") == outcome(whole["run.dir"])


def test_more_steps_extend_a_finished_run_and_at_rate_zero_change_no_weight(whole, tmp_path):
    metrics = train_here(copy_of(whole, tmp_path) | {"train.steps": 5, "train.lr": 0})
    assert [step["step"] for step in metrics] == [1, 2, 3, 4, 5] and metrics[-1]["actor/grad_norm"] > 0
    assert_same_weights(tmp_path / "run/hf", whole["run.dir"] / "hf")


@pytest.mark.parametrize("harm", ["flip", "truncate", "remove", "manifest"])
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(whole, tmp_path, capsys, harm):
    settings = copy_of(whole, tmp_path)
    newest = tmp_path / "run/checkpoints/step_000004"
    path = newest / "manifest.json" if harm == "manifest" else next(newest.glob("tensors/*.distcp"))
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.unlink() if harm == "remove" else path.write_bytes(data if harm == "flip" else data[:50])
    train_here(settings)
    assert (
        f"{newest} is damaged ({path.relative_to(newest) if harm != 'remove' else path.name}"
        in capsys.readouterr().out
    )
    assert outcome(tmp_path / "run") == outcome(whole["run.dir"])


def test_with_no_whole_checkpoint_or_a_newer_format_nothing_is_touched(whole, tmp_path):
    settings, manifest = copy_of(whole, tmp_path, 1), tmp_path / "run/checkpoints/step_000001/manifest.json"
    for text, message in (("[]", "every checkpoint .* is damaged"), ('{"format": 2}', "newer megarl")):
        manifest.write_text(text)
        with pytest.raises(megarl.UserError, match=message):
            train_here(settings)
    assert outcome(tmp_path / "run") == outcome(whole["run.dir"])


def test_a_changed_model_dataset_or_algorithm_is_refused_with_the_difference(whole, tmp_path):
    settings = copy_of(whole, tmp_path)
    for changes, message in (
        ({"algorithm.clip_high": 0.3}, r"algorithm\.clip_high: 0\.2 -> 0\.3"),
        (
            {"model.path": make_model(tmp_path / "other", "llama", seed=1, shard_size="200KB")},
            "the weights in model.path",
        ),
        ({"model.path": make_model(tmp_path / "wider", "llama", hidden_size=64)}, "hidden_size: 32 -> 64"),
        (
            {"data.train": write_jsonl(tmp_path / "prompts.jsonl", [{"prompt": "new"}])},
            "the contents of data.train",
        ),
        ({"train.steps": 3}, "beyond train.steps=3"),
    ):
        with pytest.raises(megarl.UserError, match=message):
            train_here(settings | changes)
    moved = {
        "model.path": shutil.copytree(whole["model.path"], tmp_path / "moved"),
        "data.train": shutil.copy(whole["data.train"], tmp_path),
    }
    train_here(settings | moved)
    assert outcome(tmp_path / "run") == outcome(whole["run.dir"])


def test_metadata_that_would_run_code_is_refused(whole, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    settings, newest = copy_of(whole, tmp_path), tmp_path / "run/checkpoints/step_000004"
    (newest / "tensors/.metadata").write_bytes(pickle.dumps(Payload()))
    (newest / "manifest.json").write_text(json.dumps({"format": 1, "files": {}}))
    with pytest.raises(megarl.UserError, match=r"asks for posix\.mkdir"):
        train_here(settings)
    assert main(["export", str(newest), str(tmp_path / "out")]) == 2
    assert not (tmp_path / "ran").exists()


def test_with_one_kept_and_each_write_failing_in_turn_a_whole_checkpoint_remains(
    models, tmp_path, monkeypatch
):
    settings = small_job(models["llama"], tmp_path, train__steps=1, checkpoint__keep=1)
    train_here(settings)
    root = tmp_path / "run/checkpoints"
    with megarl.Run(megarl.load_config([str(tmp_path / "run/config.yaml")])) as run:
        parts = Parts({"actor": megarl.Actor(run.source, run.config.model, run.config.train, run.mesh)})
        checkpoints = trainer_of(run).steps._checkpoints
        for failing in count(1):
            calls = count(1)

            def fallible(real, calls=calls, failing=failing):
                def call(*args, **kwargs):
                    if next(calls) == failing:
                        raise OSError(errno.ENOSPC, "injected")
                    return real(*args, **kwargs)

                return call

            with monkeypatch.context() as patch:
                for module, name in (
                    (builtins, "open"),
                    (io, "open"),
                    (os, "fsync"),
                    (os, "rename"),
                    (os, "rmdir"),
                ):
                    patch.setattr(module, name, fallible(getattr(module, name)))
                with contextlib.suppress(OSError):
                    checkpoints.save(parts, Snapshot(1 + failing, parts.states()))
                    checkpoints.wait()
            gc.collect()  # what a failed write leaves in its traceback must be safe to free
            assert folders.damage(folders.list_checkpoints(root)[0]) is None
            if next(calls) <= failing:
                break
    assert failing > 20 and len(list(root.iterdir())) == 1


def test_export_gives_the_model_of_any_checkpoint(whole, tmp_path, capsys):
    assert main(["export", str(whole["run.dir"]), str(tmp_path / "last")]) == 0
    assert_same_weights(tmp_path / "last", whole["run.dir"] / "hf")
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "last").chat_template == TEMPLATE
    train_here(whole | {"run.dir": tmp_path / "short", "train.steps": 2})
    assert main(["export", str(whole["run.dir"] / "checkpoints/step_000002"), str(tmp_path / "second")]) == 0
    assert_same_weights(tmp_path / "second", tmp_path / "short/hf")
    assert main(["export", str(whole["run.dir"]), str(tmp_path / "last")]) == 2
    assert main(["export", str(tmp_path / "absent"), str(tmp_path / "none")]) == 2
    errors = capsys.readouterr().err
    assert "already exists" in errors and "there is no checkpoint" in errors


@pytest.mark.parametrize("schedule", ["constant", "linear", "cosine"])
def test_after_the_warm_up_the_schedules_are_those_of_transformers(schedule):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.5)
    (theirs,) = transformers.get_scheduler(schedule, optimizer, 4, 20).lr_lambdas
    config = TrainConfig(lr=0.5, steps=20, warmup_steps=4, schedule=schedule)
    expected = [0.125, 0.25, 0.375, 0.5, *(0.5 * theirs(step) for step in range(4, 20))]
    assert [learning_rate(config, step) for step in range(1, 21)] == pytest.approx(expected)
    config.final_lr_ratio = 0.1
    assert learning_rate(config, 21) == pytest.approx(0.5 if schedule == "constant" else 0.05)


def test_the_scheduled_rate_is_the_one_that_moves_the_weights(models, tmp_path):
    train_here(
        small_job(models["llama"], tmp_path / "a", train__steps=1, train__lr=0.02, train__warmup_steps=2)
    )
    train_here(small_job(models["llama"], tmp_path / "b", train__steps=1, train__lr=0.01))
    assert outcome(tmp_path / "a/run") == outcome(tmp_path / "b/run")
