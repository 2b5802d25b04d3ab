import json

import pytest
import torch
from transformers import AutoModelForCausalLM

import megarl
from megarl.models.config import ModelConfig
from megarl.models.pretrained import Pretrained
from megarl.resharding.export import export_model
from megarl.workers.config import TrainConfig
from tests.support import oracle
from tests.support.tiny import KINDS, make_model


def export(model, folder, mesh, **options):
    source = Pretrained(str(model))
    actor = megarl.Actor(source, ModelConfig(dtype="float32", layers="local"), TrainConfig(), mesh)
    export_model(actor.weights(0.01), source, folder, **options)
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
