import pytest

from megarl import UserError
from megarl.distributed.layout import Layout
from megarl.models.families import read_architecture
from megarl.models.layouts import check_training_layout
from megarl.models.placement import megatron_placement, stage_layers
from megarl.models.pretrained import Pretrained


@pytest.mark.parametrize("kind", ["qwen2", "qwen3"])
def test_transformer_engine_names_are_those_that_megatron_maps_the_local_ones_to(models, kind):
    """Its layers cannot be built without a GPU, but the local spec knows them, to share checkpoints."""
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec

    renames = get_gpt_layer_local_spec(normalization="RMSNorm").submodules.sharded_state_dict_keys_map
    model = Pretrained(str(models[kind])).architecture
    local, te = (
        [shard.name for shard in megatron_placement(model, Layout(), te).shards(0)] for te in (False, True)
    )
    assert local != te
    for old, new in renames.items():
        local = [name.replace(f".{old}", f".{new}") for name in local]
    assert local == te


@pytest.mark.parametrize(
    ("vocab", "pp", "vpp", "sizes"),
    [
        (151_936, 1, 1, [36]),
        (151_936, 2, 1, [20, 16]),  # the head is worth 3.2 layers
        (151_936, 4, 1, [10, 10, 10, 6]),
        (151_936, 4, 2, [5, 5, 5, 5, 5, 5, 5, 1]),
        (151_936, 18, 2, [1] * 36),
        (1000, 4, 1, [9, 9, 9, 9]),
    ],
)
def test_the_last_stage_of_qwen3_8b_gives_up_layers_for_its_head(vocab, pp, vpp, sizes):
    sizes_8b = dict(num_hidden_layers=36, hidden_size=4096, intermediate_size=12_288, num_key_value_heads=8)
    model = read_architecture(dict(sizes_8b, model_type="qwen3", rope_theta=1e6, vocab_size=vocab))
    stages = stage_layers(model, Layout(pp, pp=pp, vpp=vpp))
    assert list(map(len, stages)) == sizes
    assert [layer for stage in stages for layer in stage] == list(range(36))


def test_layers_that_share_keys_are_in_one_stage_and_a_deeper_pipeline_is_refused(models):
    model = Pretrained(str(models["gemma4_e"])).architecture  # its layers 5 to 7 read from 3 and 4
    assert stage_layers(model, Layout(2, pp=2)) == [range(3), range(3, 8)]
    with pytest.raises(UserError, match=r"the layers from 3 on share keys.*tp=1 pp=1"):
        check_training_layout(model, Layout(5, pp=5))
