"""`python -m tests.support.planted FAULT ARGUMENTS...` runs the command line with one fault planted."""

import copy
import sys
from dataclasses import replace

from megarl.cli.main import main
from megarl.engines.local.engine import LocalEngine
from megarl.engines.local.network import Network
from megarl.engines.sglang import images
from megarl.engines.sglang.model import ServedModel
from megarl.engines.sglang.weights import WeightSender
from megarl.models.pretrained import Pretrained
from megarl.workers.model import ShardedModel
from tests.support.pictures import encoded, picture

STALE = "model.layers.2.self_attn.k_proj.weight"
FUSED = "model.layers.2.self_attn.qkv_proj.weight"  # SGLang's parameter that holds it


def wrap(holder, name):
    def decorate(function):
        original = getattr(holder, name)
        setattr(holder, name, lambda *arguments, **options: function(original, *arguments, **options))

    return decorate


def misread(source, **fields):
    _ = source.constants  # before the copy, which is to share the open files
    source = copy.copy(source)
    source.describe(source.raw_config | fields)
    return source


def engine_misreads(**fields):
    wrap(ServedModel, "write")(lambda write, source, *rest: write(misread(source, **fields), *rest))
    wrap(Network, "__init__")(lambda build, own, source, *rest: build(own, misread(source, **fields), *rest))


def rope_base():
    engine_misreads(rope_parameters={"rope_type": "default", "rope_theta": 500.0})


def epsilon():
    engine_misreads(rms_norm_eps=1e-4)


def after_each_sync(change):
    @wrap(LocalEngine, "load")
    def load(original, engine, *arguments):
        for parameter in engine.model.parameters():  # they may be the trainer's own
            parameter.data = parameter.data.clone()
        original(engine, *arguments)
        change(engine.model)


def in_each_transfer(change):
    """Changes the tensors on their way to SGLang, in a way that `rollout.verify_every` cannot see."""

    @wrap(WeightSender, "buckets")
    def buckets(original, *arguments):
        for tensors in original(*arguments):
            change(tensors)
            yield tensors


def stale_tensor():
    first = []

    def resend(tensors):
        if (fused := tensors.get(FUSED)) is not None:
            keys, _ = fused[fused.shape[1] :].chunk(2)  # the queries have as many rows as columns
            first.append(first[0] if first else keys.clone())
            keys.copy_(first[0])

    in_each_transfer(resend)

    def restore(model):
        first.append(first[0] if first else model.get_parameter(STALE).clone())
        model.get_parameter(STALE).copy_(first[0])

    after_each_sync(restore)


def unsent_tensor():
    """Once the weights have changed, SGLang is sent the first values of one tensor."""
    first = {}

    @wrap(WeightSender, "_updates")
    def updates(original, *arguments):
        for tensors, is_direct in original(*arguments):
            if FUSED in tensors:
                tensors[FUSED].copy_(first.setdefault(FUSED, tensors[FUSED].clone()))
            yield tensors, is_direct


def swapped_experts():
    def swap(model):
        for parameter in model.model.layers[1].mlp.experts.parameters():
            parameter[[3, 12]] = parameter[[12, 3]]

    after_each_sync(swap)

    def send_swapped(tensors):
        for stack in (tensor for name, tensor in tensors.items() if ".layers.1.mlp.experts." in name):
            stack[[3, 12]] = stack[[12, 3]]

    in_each_transfer(send_swapped)


def _repainted(image):
    return replace(image, name="f" + image.name[1:], data=encoded(picture(99, image.width, image.height)))


def other_pixels():
    @wrap(Network, "features")
    def features(original, network, packed):
        return original(
            network, replace(packed, spans=[replace(s, image=_repainted(s.image)) for s in packed.spans])
        )

    @wrap(images, "prompt_fields")
    def fields(original, prompt, shown, *rest):
        repainted = shown and replace(
            shown, by_id={key: _repainted(each) for key, each in shown.by_id.items()}
        )
        return original(prompt, repainted, *rest)

    sys.modules["megarl.engines.sglang.engine"].prompt_fields = images.prompt_fields


def trainers_epsilon():
    @wrap(ShardedModel, "__init__")
    def build(original, model, *arguments):
        original(model, *arguments)
        for layer in (layer for stage in model.stages for layer in stage.decoder.layers if layer.number == 2):
            layer.input_layernorm.eps = 0.1


def misloaded():
    @wrap(Pretrained, "load")
    def load(original, source, shards, into):
        original(source, shards, into)
        for shard in (shard for shard in shards if "layers.1.mlp.down_proj" in shard.pieces[0].tensor):
            into[shard.name].data.mul_(1.1)


def nothing():
    pass


if __name__ == "__main__":
    import megarl.engines.sglang.engine  # noqa: F401

    globals()[sys.argv[1]]()
    sys.exit(main(sys.argv[2:]))
