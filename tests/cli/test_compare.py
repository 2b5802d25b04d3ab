"""`megarl compare` on real engines, with faults planted by `tests/support/planted.py`."""

import os
import re
import shutil
import subprocess
import sys

import pytest
from safetensors.torch import load_file, save_file

from megarl.cli.main import main
from tests.support.forking import run_ranks
from tests.support.planted import FUSED, STALE
from tests.support.running import FORKED_SGLANG, overrides, small_job, train_here
from tests.support.tiny import KINDS, make_model
from tests.vision.test_runs import job as picture_job

slow = pytest.mark.slow
ENGINES = pytest.mark.parametrize("engine", ["local", pytest.param("sglang", marks=slow)])
SOUND = "Nothing was found"


def compared(fault, settings, ranks=1):
    arguments = ["tests.support.planted", fault, "compare", "grpo", *overrides(settings)]
    output = run_ranks(
        ranks, *arguments, status=int(fault != "nothing"), env=os.environ | FORKED_SGLANG, seconds=200
    ).stdout
    assert (SOUND in output) == (fault == "nothing") and "left out" not in output, output
    return output


def job(model, folder, **changes):
    return small_job(model, folder, rollout__max_new_tokens=100, **changes)


@ENGINES
def test_a_sound_run_shows_nothing_and_keeps_its_files(models, tmp_path, engine):
    settings = job(models["qwen3_moe"], tmp_path, train__steps=1)
    train_here(settings)
    files = {path: path.read_bytes() for path in (tmp_path / "run").rglob("*") if path.is_file()}
    output = compared("nothing", settings | {"rollout.engine": engine})
    assert "trainer and transformers" in output and "give a checkpoint's folder" in output
    assert all(path.read_bytes() == data for path, data in files.items())


@slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("kind", KINDS)
def test_no_family_shows_anything(models, tmp_path, kind, dtype):
    compared("nothing", small_job(models[kind], tmp_path, model__dtype=dtype, rollout__top_k=40))


@slow
@pytest.mark.parametrize("kind", ["qwen3_vl", "qwen3_5", "idefics3"])
def test_sound_runs_on_images_show_nothing(seeing_models, tmp_path, kind):
    compared("nothing", picture_job(seeing_models[kind], tmp_path, train__freeze_vision=kind != "qwen3_vl"))


@slow
def test_a_sound_run_with_lora_and_ranks_that_only_generate_shows_nothing(models, tmp_path):
    compared(
        "nothing", job(models["llama"], tmp_path, lora__rank=4, rollout__ranks=1, rollout__max_staleness=2), 2
    )


@slow
def test_a_model_that_is_sure_of_its_replies_shows_nothing_under_top_p_in_bf16(tmp_path):
    model = make_model(tmp_path / "model", "llama", tie_word_embeddings=False)
    weights = load_file(model / "model.safetensors")
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"].roll(1, 0) * 10
    save_file(weights, model / "model.safetensors", {"format": "pt"})
    compared("nothing", job(model, tmp_path, model__dtype="bfloat16", rollout__top_p=0.3))


@slow
def test_checkpoints_are_compared_too_also_after_their_run_has_pruned_them(models, tmp_path):
    train_here(first := job(models["llama"], tmp_path / "first", lora__rank=4, train__steps=1))
    checkpoint = first["run.dir"] / "checkpoints/step_000001"
    train_here(second := job(models["llama"], tmp_path / "second", lora__path=checkpoint, train__steps=1))
    shutil.rmtree(checkpoint)
    assert "trainer and transformers" in compared("nothing", second)


@ENGINES
def test_a_stale_tensor_is_named(models, tmp_path, engine):
    output = compared("stale_tensor", job(models["qwen2"], tmp_path, rollout__engine=engine))
    assert f"a sync does not update {STALE}" in output and "odd one out" not in output


@slow
def test_sglangs_checksums_name_a_stale_tensor_in_bf16(models, tmp_path):
    settings = job(models["qwen2"], tmp_path, rollout__engine="sglang", model__dtype="bfloat16")
    arguments = ["tests.support.planted", "unsent_tensor", "compare", "grpo", *overrides(settings)]
    result = run_ranks(1, *arguments, status=1, env=os.environ | FORKED_SGLANG, seconds=200)
    assert f"SGLang's {FUSED} differs from the trainer's" in result.stderr and SOUND not in result.stdout


@ENGINES
def test_a_wrong_rope_base_is_named_with_its_value(models, tmp_path, engine):
    output = compared("rope_base", job(models["qwen2"], tmp_path, rollout__engine=engine))
    assert "The odd one out is the engine" in output and "The gap grows with depth" in output
    factor, base = re.search(r"rope base: .* at (\S+) times its base of (\S+)\. ", output).groups()
    assert float(factor) * float(base) == pytest.approx(500, rel=0.05) and "stale" not in output


@slow
@ENGINES
def test_a_wrong_epsilon_is_named_with_its_value(models, tmp_path, engine):
    output = compared("epsilon", job(models["qwen2"], tmp_path, rollout__engine=engine))
    assert "The odd one out is the engine" in output and "The gap does not grow with depth" in output
    assert "norms' epsilon: the trainer matches the engine at 1.0e-04" in output and "stale" not in output


@slow
@pytest.mark.parametrize(
    ("ranks", "layout"),
    [(1, {}), (1, dict(rollout__engine="sglang")), (4, dict(parallel__ep=2, parallel__pp=2))],
)
def test_swapped_experts_are_named(tmp_path, ranks, layout):
    model = make_model(tmp_path / "model", "qwen3_moe", num_experts=16)
    output = compared("swapped_experts", job(model, tmp_path, **layout), ranks)
    assert "The odd one out is the engine" in output and "The gap follows the routes" in output
    assert "swapped the experts 3 and 12 of layer 1" in output and "stale" not in output


@slow
@ENGINES
def test_other_pixels_are_named(seeing_models, tmp_path, engine):
    output = compared(
        "other_pixels", picture_job(seeing_models["qwen3_vl"], tmp_path, rollout__engine=engine)
    )
    assert "The odd one out is the engine" in output and "The gap starts at an image" in output
    assert "They see other pixels" in output


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (1, {}),
        pytest.param(4, dict(parallel__tp=2, parallel__pp=2), marks=slow),
        pytest.param(4, dict(parallel__cp=2), marks=slow),
    ],
)
def test_a_fault_in_the_trainer_is_traced_to_its_layer(models, tmp_path, ranks, layout):
    output = compared("trainers_epsilon", job(models["qwen2"], tmp_path, **layout), ranks)
    assert "The odd one out is the trainer" in output and "departs from transformers in layer 2:" in output


@slow
def test_a_fault_that_trainer_and_engine_share_is_traced_too(models, tmp_path):
    output = compared("misloaded", job(models["qwen2"], tmp_path))
    assert "The odd one out is transformers" in output and "departs from transformers in layer 1:" in output


@slow
def test_it_starts_the_ranks_that_the_layout_needs(models, tmp_path):
    command = [sys.executable, "-m", "megarl.cli", "compare", "ppo"]
    settings = job(models["llama"], tmp_path, parallel__tp=2)
    result = subprocess.run([*command, *overrides(settings)], capture_output=True, text=True, check=False)
    assert result.returncode == 0 and SOUND in result.stdout and "TP 2" in result.stdout + result.stderr, (
        result
    )


def test_a_run_without_an_engine_is_refused(models, tmp_path, capsys):
    assert main(["compare", "sft", f"model.path={models['llama']}", f"data.train={tmp_path}/rows.jsonl"]) == 2
    assert "has no engine" in capsys.readouterr().err
