import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import megarl
from megarl.config.model import ModelConfig
from megarl.config.train import TrainConfig
from megarl.models.pretrained import Pretrained
from megarl.resharding.export import export_model
from tests.support import oracle
from tests.support.forking import run_ranks
from tests.support.tiny import KINDS, make_model, save_unusually, with_vision


def export(model, folder, mesh, **options):
    source = Pretrained(str(model))
    actor = megarl.Actor(source, ModelConfig(dtype="float32", layers="local"), TrainConfig(), mesh)
    export_model(actor.weights(0.01), source, folder, mesh, **options)
    return oracle.read_tensors(folder)


@pytest.mark.parametrize("kind", KINDS)
def test_an_export_reloads_with_exactly_the_expected_keys_and_equal_logits(models, mesh, tmp_path, kind):
    tensors = export(models[kind], tmp_path / "hf", mesh, file_bytes=100_000)
    torch.testing.assert_close(tensors, oracle.read_tensors(models[kind]), rtol=0, atol=0)
    files = set(json.loads((tmp_path / "hf/model.safetensors.index.json").read_text())["weight_map"].values())
    assert len(files) > 2 and all((tmp_path / "hf" / file).stat().st_size < 110_000 for file in files)
    _, report = AutoModelForCausalLM.from_pretrained(tmp_path / "hf", output_loading_info=True)
    assert not any(report.values())
    ids = torch.arange(3, 40)[None]
    assert torch.equal(*(oracle.load_model(folder)(ids).logits for folder in (tmp_path / "hf", models[kind])))


def test_a_vocabulary_of_five_is_exported_with_five_rows(mesh, tmp_path):
    tensors = export(make_model(tmp_path / "model", "qwen2", vocab_size=5), tmp_path / "hf", mesh)
    assert len(tensors["lm_head.weight"]) == len(tensors["model.embed_tokens.weight"]) == 5


def test_all_ranks_write_an_export_whatever_the_form_of_its_source(models, tmp_path):
    stacked = save_unusually(models["qwen3_moe"], tmp_path / "stacked", "as held in memory")
    sources = [stacked, with_vision(models["qwen3_5"], tmp_path / "seeing", "qwen3_5")]
    (out := tmp_path / "out").mkdir()
    run_ranks(3, "tests.support.exporting_ranks", out, *sources)
    for source in sources:
        folder = out / source.name
        torch.testing.assert_close(oracle.read_tensors(folder), oracle.read_tensors(source), rtol=0, atol=0)
        counts = [int((out / f"{source.name}-{rank}").read_text()) for rank in range(3)]
        files = [f"model-{number + 1:05}-of-{sum(counts):05}.safetensors" for number in range(sum(counts))]
        assert min(counts) > 0 and sorted(path.name for path in folder.glob("*.safetensors")) == files
        index = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
        assert index == {key: file for file in files for key in load_file(folder / file)}
        assert (folder / "note").read_text() == "hi"
