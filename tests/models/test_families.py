"""A family made of known blocks is one file, which reads real configurations or refuses them by name."""

import json
import re

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

import megarl
from megarl import UserError
from megarl.config.engine import EngineLayout
from megarl.models import families
from megarl.models.layouts import check_engine_layout
from megarl.models.pretrained import Pretrained
from megarl.models.table import parameter_count
from tests.support import oracle, scenarios, tiny
from tests.support.published import CONFIGS
from tests.support.running import ROOT, small_job, train_here

NEW = {
    "smollm3": dict(no_rope_layers=[1, 0, 1, 0]),
    "granite": dict(attention_multiplier=0.9),
    "patchwork": {},
}


@pytest.fixture
def new_families(monkeypatch):
    monkeypatch.setattr(families, "__path__", [*families.__path__, str(ROOT / "tests/support/families")])
    families.model_types()  # which imports the made-up family, and so registers it with transformers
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
    assert families.read_architecture(config | {field: 1.0}).attentions[0].scale == 1
    with pytest.raises(UserError, match=f"sets {field}=8.0, which megarl does not implement"):
        families.read_architecture(config | {field: 8.0})


FILES = {path.stem: path for path in [*CONFIGS.glob("*.json"), *CONFIGS.with_name("newer").glob("*.json")]}


def published(name):
    """Some files are of copies in NVFP4, which differ from the originals only in that."""
    raw = json.loads(FILES[name].read_text())
    return {
        key: value for key, value in raw.items() if not ("NVFP4" in name and key == "quantization_config")
    }


PUBLISHED = sorted(name for name in FILES if published(name)["model_type"] in families.model_types())


@pytest.mark.skipif(not CONFIGS.is_dir(), reason="needs the published configurations")
def test_published_models_of_all_the_newer_families_are_among_those_read():
    for name in (
        "Qwen3.5-9B",
        "Qwen3.5-35B-A3B",
        "GLM-4.5-Air",
        "GLM-4.7-Flash",
        "DeepSeek-V3",
        "gemma-3-1b-it",
        *("Qwen3.6-27B-NVFP4", "Qwen3.6-35B-A3B-NVFP4", "MiniMax-M2.5", "Kimi-K2.5"),
        *("gpt-oss-20b", "gpt-oss-120b", "gemma-4-26B-A4B", "Gemma-4-31B-IT-NVFP4"),
        *("Nemotron-3-Nano-30B-A3B", "Nemotron-H-56B-Base-8K", "NVIDIA-Nemotron-3-Super-120B-A12B-FP8"),
    ):
        assert name in PUBLISHED


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_model_has_the_parameters_of_transformers_text_model(name):
    raw = published(name)
    as_known = raw | {"model_type": re.sub("kimi_k2$", "deepseek_v3", raw["model_type"]), "auto_map": {}}
    with torch.device("meta"):
        whole = AutoConfig.for_model(**as_known)
        if "-VL-" in name:  # whose text model has no class of its own with a head
            theirs = AutoModelForImageTextToText.from_config(whole)
            del theirs.model.visual
        else:
            theirs = AutoModelForCausalLM.from_config(whole.get_text_config())
    assert parameter_count(families.read_architecture(raw)) == theirs.num_parameters()


@pytest.mark.parametrize(
    ("kind", "change", "named"),
    [
        ("gemma3", dict(final_logit_softcapping=30.0), "final_logit_softcapping"),
        ("gemma3", dict(attn_logit_softcapping=50.0), "attn_logit_softcapping"),
        ("gemma3", dict(use_bidirectional_attention=True), "use_bidirectional_attention"),
        ("gemma3", dict(hidden_activation="gelu"), "hidden_activation"),
        ("qwen3_5", dict(attn_output_gate=False), "attn_output_gate"),
        ("qwen3_5", dict(attention_bias=True), "attention_bias"),
        ("qwen3_5", dict(hidden_act="relu"), "hidden_act"),
        ("qwen3_5", dict(linear_num_value_heads=6), "linear_num_value_heads"),
        ("qwen3_5", dict(layer_types=["sliding_attention"] * 4), "layer_types"),
        ("qwen3_5", dict(model_type="qwen3_5", architectures=None), "text_config"),
        ("qwen3_5_moe", dict(mlp_only_layers=[1]), "mlp_only_layers"),
        ("qwen3_5_moe", dict(norm_topk_prob=False), "norm_topk_prob"),
        ("gpt_oss", dict(hidden_act="gelu"), "hidden_act"),
        ("gpt_oss", dict(model_type="glm_moe_dsa"), "has sparse attention"),
        ("gemma4", dict(attention_bias=True), "attention_bias"),
        ("gemma4", dict(use_bidirectional_attention="all"), "use_bidirectional_attention"),
        ("gemma4", dict(per_layer_config={"1": {"intermediate_size": 8}}), "intermediate_size"),
        ("gemma4_e", dict(vocab_size_per_layer_input=64), "vocab_size_per_layer_input"),
        ("gemma4_e", dict(num_kv_shared_layers=7), "num_kv_shared_layers"),
        ("qwen3_next", dict(decoder_sparse_step=2), "decoder_sparse_step"),
        ("minimax_m2", dict(qk_norm_type="per_head"), "qk_norm_type"),
        ("minimax_m2", dict(shared_intermediate_size=8), "shared_intermediate_size"),
        ("nemotron_h", dict(mlp_hidden_act="silu"), "mlp_hidden_act"),
        ("nemotron_h", dict(use_bias=True), "use_bias"),
        ("nemotron_h", dict(use_conv_bias=False), "use_conv_bias"),
        ("nemotron_h", dict(time_step_limit=[0.001, 100.0]), "time_step_limit"),
        ("nemotron_h", dict(n_groups=3), "n_groups"),
        ("nemotron_h", dict(residual_in_fp32=True), "residual_in_fp32"),
        ("nemotron_h", dict(tie_word_embeddings=True), "tie_word_embeddings"),
        ("nemotron_moe", dict(n_shared_experts=2), "n_shared_experts"),
        ("glm4_moe", dict(n_group=5), "n_group"),
        ("deepseek_v3", dict(scoring_func="softmax"), "scoring_func"),
        ("deepseek_v3", dict(topk_method="greedy"), "topk_method"),
        ("deepseek_v3", dict(swiglu_limit=7.0), "swiglu_limit"),
        ("deepseek_v3", dict(index_topk=2048), "index_topk"),
        ("deepseek_v3", dict(llama_4_scaling={"beta": 0.1}), "llama_4_scaling"),
        ("qwen3_5", dict(linear_num_key_heads=0), "linear_num_key_heads"),
        ("deepseek_v3", dict(moe_layer_freq=2), "moe_layer_freq"),
        ("deepseek_v3", dict(attention_bias=True), "attention_bias"),
        ("deepseek_v3", dict(num_key_value_heads=2), "num_key_value_heads"),
        ("glm4_moe_lite", dict(first_k_dense_replace=2), "first_k_dense_replace"),
    ],
)
def test_a_field_that_changes_the_maths_of_a_newer_family_is_refused_by_name(models, kind, change, named):
    with pytest.raises(UserError, match=named):
        families.read_architecture(json.loads((models[kind] / "config.json").read_text()) | change)


def test_layers_with_equal_ropes_share_one_object_by_which_the_local_engine_finds_their_rotation(models):
    ropes = [layer.blocks[0].rope for layer in Pretrained(str(models["gemma3"])).architecture.layers]
    assert len(set(map(id, ropes))) == len(set(ropes)) < len(ropes)


def test_sglang_serves_a_window_that_it_ignores_only_while_no_sequence_outgrows_it(models):
    windows, gemma = (Pretrained(str(models[kind])).architecture for kind in ("windows", "gemma3"))
    check_engine_layout(windows, "sglang", EngineLayout(), 1, context=5)
    check_engine_layout(gemma, "sglang", EngineLayout(), 1, context=200)
    with pytest.raises(UserError, match=r"ignores sliding_window=5; set rollout\.max_context=5"):
        check_engine_layout(windows, "sglang", EngineLayout(), 1, context=6)


@pytest.mark.parametrize(
    ("kind", "change", "named"),
    [
        ("deepseek_v3", dict(tie_word_embeddings=True), "tie_word_embeddings"),
        ("deepseek_v3", dict(rope_parameters=tiny.LLAMA3_ROPE), "llama3"),
        ("deepseek_v3", dict(rope_parameters=dict(tiny.YARN, truncate=False)), "truncate"),
        ("deepseek_v3", dict(rope_parameters=dict(tiny.YARN, attention_factor=2.0)), "attention_factor"),
        ("deepseek_v3", dict(rope_parameters=dict(tiny.YARN, mscale=0.7)), "mscale_all_dim"),
        ("deepseek_v3", dict(rope_parameters=dict(tiny.YARN, mscale_all_dim=0.7)), "mscale"),
        ("glm4_moe", dict(tie_word_embeddings=True), "tie_word_embeddings"),
        ("glm4_moe_lite", dict(mlp_layer_types=["sparse", "dense"] * 2, q_lora_rank=8), "dense layers after"),
        ("glm4_moe_lite", dict(q_lora_rank=None), "q_proj"),
        ("gemma3", dict(tie_word_embeddings=False), "a head"),
        ("qwen3_5", dict(layer_types=["full_attention", *["linear_attention"] * 3]), "layer_types"),
    ],
)
def test_what_sglang_would_compute_otherwise_is_left_to_the_local_engine(models, kind, change, named):
    model = families.read_architecture(json.loads((models[kind] / "config.json").read_text()) | change)
    check_engine_layout(model, "local", EngineLayout(), 1)
    with pytest.raises(UserError, match=f"SGLang ignores .*{named}"):
        check_engine_layout(model, "sglang", EngineLayout(), 1)


@pytest.mark.parametrize("name", PUBLISHED)
def test_sglang_serves_each_published_model(name):
    model = families.read_architecture(published(name))
    assert model.sglang.ignores is None
