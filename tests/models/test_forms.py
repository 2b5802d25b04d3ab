"""Checkpoints as they are published: inside a vision model, with prediction layers, in FP8 or in INT4."""

import json
import shutil
import subprocess

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText

from megarl import UserError
from megarl.cli.main import main
from megarl.config.engine import EngineConfig
from megarl.distributed.layout import Layout
from megarl.engines.sglang.launch import find_python
from megarl.models.placement import megatron_placement
from megarl.models.pretrained import Pretrained
from tests.support import oracle, tiny
from tests.support.running import small_job, train_here


def trained_export(source, folder, **changes):
    """The run's export, which `megarl export` must repeat from the checkpoint once the source is gone."""
    metrics = train_here(small_job(source, folder, rollout__save=True, checkpoint__every=1, **changes))
    assert max(step["rollout/logprob_gap"] for step in metrics) < (0.1 if changes else 1e-5)
    shutil.rmtree(source)
    assert main(["export", str(folder / "run"), str(folder / "again")]) == 0
    exported = oracle.read_tensors(folder / "run/hf")
    torch.testing.assert_close(oracle.read_tensors(folder / "again"), exported, rtol=0, atol=0)
    return exported


@pytest.mark.parametrize("kind", [pytest.param("qwen3_5", marks=pytest.mark.slow), "qwen3_5_moe", "gemma3"])
def test_the_export_of_a_vision_model_has_its_keys_its_untrained_tensors_and_the_trained_text_model(
    models, tmp_path, kind
):
    source = tiny.with_vision(models[kind], tmp_path / "model", kind)
    stored = {key: tensor.clone() for key, tensor in oracle.read_tensors(source).items()}
    exported = trained_export(source, tmp_path)
    assert exported.keys() == stored.keys()
    untrained = [key for key in stored if "language_model" not in key and "lm_head" not in key]
    assert len(untrained) > 10 and (tmp_path / "again/preprocessor_config.json").exists()
    for key in untrained:
        torch.testing.assert_close(exported[key], stored[key], rtol=0, atol=0)

    whole, report = AutoModelForImageTextToText.from_pretrained(tmp_path / "run/hf", output_loading_info=True)
    assert not report["missing_keys"]
    text = oracle.load_model(models[kind])
    text.model.load_state_dict(whole.model.language_model.state_dict())
    text.lm_head.load_state_dict(whole.lm_head.state_dict())
    expected = oracle.train(models[kind], sorted((tmp_path / "run/rollouts").iterdir()), 0.8, 0.01, 0.001)
    assert oracle.worst_error(oracle.as_checkpoint(text, text.parameters()), expected.weights) < (1e-5, "")


@pytest.mark.parametrize("kind", ["gpt_oss", pytest.param("gemma4_e", marks=pytest.mark.slow)])
def test_mxfp4_and_gemma_4s_unused_tensors_train_as_transformers_reads_them(tmp_path, kind):
    plain, source = (
        tiny.make_model(tmp_path / "plain", kind, hidden_size=64 if kind == "gpt_oss" else 32),
        tmp_path / "model",
    )
    if kind == "gpt_oss":
        stored = tiny.in_mxfp4(plain, source)
        save_file(stored, plain / "model.safetensors", {"format": "pt"})
        for rank in range(4):  # whose columns begin within a group of 32
            layout = Layout(4, tp=4, etp=4)
            torch.testing.assert_close(
                load_rank(source, layout, rank), load_rank(plain, layout, rank), rtol=0, atol=0
            )
    else:
        stored = dict.fromkeys(oracle.read_tensors(tiny.as_published_gemma4(plain, source)))
    exported = trained_export(source, tmp_path)
    assert exported.keys() == stored.keys()
    expected = oracle.train(plain, sorted((tmp_path / "run/rollouts").iterdir()), 0.8, 0.01, 0.001).weights
    text = {key.replace("language_model.", ""): tensor for key, tensor in exported.items()}
    assert oracle.worst_error({name: text[name] for name in expected}, expected) < (1e-5, "")
    assert "quantization_config" not in (tmp_path / "again/config.json").read_text()


def load_rank(folder, layout, rank):
    source = Pretrained(str(folder))
    shards = megatron_placement(source.architecture, layout, te=False).shards(rank)
    tensors = {shard.name: torch.full(shard.shape, torch.nan) for shard in shards}
    source.load(shards, tensors)
    return tensors


def test_fp8_slices_that_cut_through_blocks_are_those_of_the_widened_model(models, tmp_path):
    meant = tiny.in_fp8(models["deepseek_v3"], tmp_path / "fp8")
    shutil.copytree(models["deepseek_v3"], tmp_path / "wide")
    save_file(meant, tmp_path / "wide/model.safetensors")
    for rank in range(4):
        found, expected = (
            load_rank(tmp_path / each, Layout(4, tp=4, etp=4), rank) for each in ("fp8", "wide")
        )
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_kimi_in_fp8_trains_in_bf16_and_exports_without_scales_and_with_its_biases_in_fp32(models, tmp_path):
    meant = tiny.in_fp8(models["deepseek_v3"], tmp_path / "model")
    tiny.rename_to_kimi(tmp_path / "model")
    meant = {key: tensor.clone() for key, tensor in meant.items()}
    exported = trained_export(tmp_path / "model", tmp_path, model__dtype="bfloat16")
    assert exported.keys() == meant.keys()
    config = json.loads((tmp_path / "run/hf/config.json").read_text())
    assert config["model_type"] == "kimi_k2" and "quantization_config" not in config
    bias, prediction = "model.layers.1.mlp.gate.e_score_correction_bias", "model.layers.4.eh_proj.weight"
    torch.testing.assert_close(exported[bias], meant[bias], rtol=0, atol=0)
    torch.testing.assert_close(exported[prediction], meant[prediction].bfloat16(), rtol=0, atol=0)


def test_int4_slices_that_cut_through_groups_are_those_of_the_widened_model(models, tmp_path):
    meant = tiny.as_kimi_k25(models["deepseek_v3"], tmp_path / "int4")
    shutil.copytree(tmp_path / "int4", tmp_path / "wide")
    save_file(meant, tmp_path / "wide/model.safetensors")
    for rank in range(4):
        found, expected = (
            load_rank(tmp_path / each, Layout(4, tp=4, etp=4), rank) for each in ("int4", "wide")
        )
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.slow
def test_the_int4_of_the_tests_is_that_of_compressed_tensors(models, tmp_path):
    """SGLang's environment has that library."""
    save_file(tiny.as_kimi_k25(models["deepseek_v3"], tmp_path / "int4"), tmp_path / "meant")
    program = """
import sys, types, torch, safetensors.torch
sys.modules["torchvision._meta_registrations"] = types.ModuleType("")  # as in sglang_launcher.py
from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32
stored, meant = map(safetensors.torch.load_file, sys.argv[1:])
key = "language_model.model.layers.2.mlp.experts.5.down_proj.weight"
levels = unpack_from_int32(stored[key + "_packed"], 4, stored[key + "_shape"])
assert torch.equal(levels * stored[key + "_scale"].float().repeat_interleave(8, 1), meant[key])
"""
    files = [tmp_path / "int4/model.safetensors", tmp_path / "meant"]
    subprocess.run([find_python(EngineConfig()), "-c", program, *files], check=True)


def test_kimi_k25_exports_widened_with_its_tower_and_transformers_loads_what_was_trained(models, tmp_path):
    meant = tiny.as_kimi_k25(models["deepseek_v3"], tmp_path / "model")
    start = shutil.copytree(
        models["deepseek_v3"], tmp_path / "start", ignore=shutil.ignore_patterns("model*")
    )
    text = {key.removeprefix("language_model."): t for key, t in meant.items() if key.startswith("language")}
    save_file(text, start / "model.safetensors", {"format": "pt"})
    assert trained_export(tmp_path / "model", tmp_path).keys() == meant.keys()
    whole, found = AutoModelForImageTextToText.from_pretrained(tmp_path / "run/hf"), oracle.load_model(start)
    found.model.load_state_dict(whole.model.language_model.state_dict())
    found.lm_head.load_state_dict(whole.lm_head.state_dict())
    expected = oracle.train(start, sorted((tmp_path / "run/rollouts").iterdir()), 0.8, 0.01, 0.001)
    assert oracle.worst_error(oracle.as_checkpoint(found, found.parameters()), expected.weights) < (1e-5, "")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda config, tensors: config.pop("quantization_config"), "in FP8, but its config.json has no"),
        (
            lambda config, tensors: config["quantization_config"].update(weight_block_size=[128, 128]),
            "scale_inv",
        ),
        (lambda config, tensors: tensors.pop("model.layers.0.mlp.up_proj.weight_scale_inv"), "it is missing"),
        (
            lambda config, tensors: tensors.pop("model.layers.2.mlp.gate.e_score_correction_bias"),
            "it is missing",
        ),
        (
            lambda config, tensors: tensors.update({"model.layers.5.norm.weight": torch.ones(1)}),
            "has no place",
        ),
    ],
)
def test_fp8_without_its_scales_and_other_damage_is_refused(models, tmp_path, damage, message):
    folder = tmp_path / "model"
    tiny.in_fp8(models["deepseek_v3"], folder)
    config = json.loads((folder / "config.json").read_text())
    tensors = {key: tensor.clone() for key, tensor in load_file(folder / "model.safetensors").items()}
    damage(config, tensors)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(UserError, match=message):
        load_rank(folder, Layout(), 0)
