"""A family made of known blocks is one file."""

import json

import pytest

import megarl
from megarl import UserError
from megarl.models import families
from tests.support import oracle, scenarios, tiny
from tests.support.published import CONFIGS
from tests.support.running import ROOT, small_job, train_here

NEW = {"smollm3": dict(no_rope_layers=[1, 0, 1, 0]), "granite": dict(attention_multiplier=0.9)}


@pytest.fixture
def new_families(monkeypatch):
    monkeypatch.setattr(families, "__path__", [*families.__path__, str(ROOT / "tests/support/families")])
    monkeypatch.setattr(tiny, "KINDS", {name: (name, settings) for name, settings in NEW.items()})


@pytest.mark.parametrize("kind", NEW)
def test_a_new_file_samples_and_trains_to_the_gradient_of_transformers(
    new_families, tmp_path, monkeypatch, kind
):
    gradients, build = [], megarl.Actor.__init__

    def recording(actor, *arguments):
        build(actor, *arguments)
        scenarios.record_gradients(actor, gradients)

    monkeypatch.setattr(megarl.Actor, "__init__", recording)
    model = tiny.make_model(tmp_path / "model", kind)
    metrics = train_here(small_job(model, tmp_path, rollout__save=True))
    expected = oracle.train(model, sorted((tmp_path / "run/rollouts").iterdir()), 0.8, 0.01, 0.001)
    assert max(step["rollout/logprob_gap"] for step in metrics) < 1e-5
    for found, wanted in zip(gradients, expected.gradients, strict=True):
        assert oracle.worst_error(found, wanted) < (1e-5, "")
    assert oracle.worst_error(oracle.read_tensors(tmp_path / "run/hf"), expected.weights) < (1e-5, "")


@pytest.mark.parametrize("field", ["logits_scaling", "residual_multiplier", "embedding_multiplier"])
def test_a_field_that_the_family_does_not_read_must_have_its_default(new_families, field):
    config = {"model_type": "granite", "rope_theta": 1e4}
    assert families.read_architecture(config | {field: 1.0}).attention.scale == 1
    with pytest.raises(UserError, match=f"sets {field}=8.0, which megarl does not implement"):
        families.read_architecture(config | {field: 8.0})


@pytest.mark.skipif(not CONFIGS.is_dir(), reason="needs the published configurations")
def test_every_published_model_of_a_supported_family_is_read():
    configs = [json.loads(path.read_text()) for path in CONFIGS.glob("*.json")]
    supported = [config for config in configs if config["model_type"] in families.model_types()]
    assert len(supported) >= 8
    for config in supported:
        assert len(families.read_architecture(config).layers) == config["num_hidden_layers"]
