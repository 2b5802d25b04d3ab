import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import megarl.models.stored
from megarl import UserError
from megarl.config.engine import EngineLayout
from megarl.distributed.layout import Layout
from megarl.models.families import read_architecture
from megarl.models.layouts import check_engine_layout, check_training_layout
from megarl.models.placement import megatron_placement
from megarl.models.pretrained import Pretrained
from tests.support import oracle
from tests.support.tiny import END, EOS, UNUSUAL_FORMS, make_model, save_unusually

LLAMA = dict(model_type="llama", hidden_size=8, num_attention_heads=2)


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_theta": 400.0},
        {"rope_theta": 400, "rope_scaling": None},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 400.0}},
    ],
)
def test_rope_theta_is_read_from_the_old_and_the_new_layout(rope):
    assert read_architecture(LLAMA | rope).attentions[0].rope.frequencies == pytest.approx([1, 1 / 20])


def test_rope_scaling_in_the_old_layout_applies():
    model = read_architecture(
        LLAMA | {"rope_theta": 400.0, "rope_scaling": {"type": "linear", "factor": 2.0}}
    )
    assert model.attentions[0].rope.frequencies == pytest.approx([1 / 2, 1 / 40])


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"rope_theta": None}, "rope_theta"),
        ({"model_type": "gemma2"}, "gemma2"),
        ({"architectures": ["LlamaForTokenClassification"]}, "LlamaForTokenClassification"),
        ({"architectures": ["LlamaForSequenceClassification"], "num_labels": 2}, "label"),
        ({"sliding_window": 4096}, "sliding_window"),
        ({"layer_types": ["sliding_attention"] * 32}, "layer_types"),
        ({"model_type": "qwen2", "layer_types": ["sliding_attention"] * 32}, "no sliding_window in use"),
        ({"quantization_config": {"quant_method": "fp8"}}, "quantization_config"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"attention_bias": True}, "attention_bias"),
        ({"mlp_bias": True}, "mlp_bias"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(change, named):
    with pytest.raises(UserError, match=named):
        read_architecture(LLAMA | {"rope_theta": 1e4} | change)


def test_a_sliding_window_that_is_switched_off_is_accepted():
    qwen = {"model_type": "qwen2", "rope_theta": 1e6, "use_sliding_window": False, "sliding_window": 32768}
    assert read_architecture(LLAMA | qwen).attentions[0].qkv_bias


def test_the_stop_ids_include_all_of_the_generation_config(models):
    assert Pretrained(str(models["llama"])).stop_ids == {EOS, END}


def load_rank(source, layout, rank):
    shards = megatron_placement(source.architecture, layout, te=False).shards(rank)
    tensors = {shard.name: torch.full(shard.shape, torch.nan) for shard in shards}
    source.load(shards, tensors)
    return tensors


def test_qkv_is_fused_kv_head_by_kv_head_and_cut_evenly_at_tp_4(models):
    """4 query heads and 2 KV heads of 16, in a model 32 wide."""
    stored = oracle.read_tensors(models["llama"])
    q, k, v = (stored[f"model.layers.0.self_attn.{x}_proj.weight"].split(16) for x in "qkv")
    expected = [(q[0], q[1]), (k[0], v[0]), (q[2], q[3]), (k[1], v[1])]
    for rank, heads in enumerate(expected):
        tensors = load_rank(Pretrained(str(models["llama"])), Layout(4, tp=4, etp=4), rank)
        assert torch.equal(tensors["0.decoder.layers.0.self_attention.linear_qkv.weight"], torch.cat(heads))


def test_a_rank_reads_only_its_slices(models, monkeypatch):
    source, read = Pretrained(str(models["qwen2"])), []
    load_rank(source, Layout(), 0)
    real_open = megarl.models.stored.safe_open

    class Counting:
        def __init__(self, *arguments):
            self.file = real_open(*arguments)

        def __enter__(self):
            return self

        def __exit__(self, *error):
            pass

        def get_slice(self, name):
            self.slice = self.file.get_slice(name)
            return self

        def __getitem__(self, index):
            read.append(self.slice[index].numel())
            return self.slice[index]

    monkeypatch.setattr(megarl.models.stored, "safe_open", Counting)
    tensors = load_rank(source, Layout(4, tp=2, pp=2, etp=2), 0)
    whole = sum(tensor.numel() for tensor in oracle.read_tensors(models["qwen2"]).values())
    assert sum(read) == sum(tensor.numel() for tensor in tensors.values()) < 0.35 * whole


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda tensors: tensors.pop("model.norm.weight"), r"model.norm.weight \(32,\), but it is missing"),
        (lambda tensors: tensors.update({"model.norm.weight": torch.ones(3)}), r"but it is \(3,\)"),
        (lambda tensors: tensors.update({"score.weight": torch.ones(3)}), "holds score.weight"),
        (lambda tensors: tensors.update({"lm_head.weight": torch.ones(101, 32)}), "a head of its own"),
    ],
)
def test_weights_that_do_not_fit_the_config_are_refused(tmp_path, damage, message):
    path = make_model(tmp_path, "llama") / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    damage(tensors)
    save_file(tensors, path)
    with pytest.raises(UserError, match=message):
        load_rank(Pretrained(str(tmp_path)), Layout(), 0)


@pytest.mark.parametrize("kind", ["qwen3_moe", "mixtral", "llama"])
@pytest.mark.parametrize("form", UNUSUAL_FORMS)
def test_what_transformers_loads_we_load_alike(models, tmp_path, kind, form):
    folder = save_unusually(models[kind], tmp_path / "model", form)
    theirs, usual = (oracle.load_model(each).state_dict() for each in (folder, models[kind]))
    torch.testing.assert_close(theirs, usual, rtol=0, atol=0)
    layout = Layout(2, tp=2, etp=2)
    found, expected = (load_rank(Pretrained(str(each)), layout, 1) for each in (folder, models[kind]))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_missing_parts_of_a_checkpoint_are_named(models, tmp_path):
    with pytest.raises(UserError, match="no such folder"):
        Pretrained(str(tmp_path / "absent"))
    with pytest.raises(UserError, match=r"no config\.json"):
        Pretrained(str(tmp_path))
    shutil.copy(models["llama"] / "config.json", tmp_path)
    with pytest.raises(UserError, match="no tokenizer"):
        _ = Pretrained(str(tmp_path)).tokenizer
    with pytest.raises(UserError, match=r"cannot read the weights in .*model\.safetensors"):
        load_rank(Pretrained(str(tmp_path)), Layout(), 0)


@pytest.fixture
def smol(models, tmp_path):
    config = json.loads((models["llama"] / "config.json").read_text())
    geometry = dict(hidden_size=576, num_attention_heads=9, num_key_value_heads=3, intermediate_size=1536)
    (tmp_path / "config.json").write_text(json.dumps(config | geometry))
    return Pretrained(str(tmp_path)).architecture


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        (
            Layout(2, tp=2, etp=2),
            "9 attention heads. With 2 ranks, these layouts work: tp=1 pp=1; tp=1 pp=2$",
        ),
        (Layout(3, pp=2), "does not divide the 3 ranks started. .*tp=1 pp=3; tp=3 pp=1$"),
        (Layout(6, pp=6), "more than the model's 4 layers"),
        (Layout(1, vpp=2), "parallel.pp must be above 1"),
        (Layout(2, ep=2), "need a model with experts"),
    ],
)
def test_an_impossible_layout_is_refused_with_those_that_work(smol, layout, message):
    with pytest.raises(UserError, match=message):
        check_training_layout(smol, layout)


def test_an_impossible_engine_layout_is_refused_with_those_that_work(smol):
    with pytest.raises(UserError, match=r"it can be: 1, 3$"):
        check_engine_layout(smol, "sglang", EngineLayout(2), 6)


def test_what_sglang_would_compute_differently_is_refused_for_it_alone(models):
    model = Pretrained(str(models["mixed_moe"])).architecture
    check_engine_layout(model, "local", EngineLayout(), 1)
    with pytest.raises(UserError, match="ignores mlp_only_layers"):
        check_engine_layout(model, "sglang", EngineLayout(), 1)


def test_yarn_lengthens_the_context():
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 100}
    config = LLAMA | {"rope_theta": 1e4, "max_position_embeddings": 100}
    assert [read_architecture(config | rope).context for rope in ({}, {"rope_scaling": yarn})] == [
        100,
        400,
    ]
