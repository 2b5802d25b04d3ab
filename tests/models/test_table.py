import pytest

from megarl.distributed import Layout
from megarl.models.placement import megatron_placement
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
