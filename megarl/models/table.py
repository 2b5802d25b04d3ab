"""The parameter table. Loading, engine sync, checkpoints and export are all derived from it."""

import math
from dataclasses import replace
from functools import cache

from megarl.models.architecture import Architecture
from megarl.models.blocks.experts import ExpertNames, Experts
from megarl.models.entries import TOWER, Split, TableEntry, single_tensor

EMBEDDING = "embedding.word_embeddings.weight"
OUTPUT = "output_layer.weight"
_OUTPUT_NORMS = {  # in the checkpoint and in Megatron, by whether the block mixes tokens
    True: ("post_attention_layernorm.weight", "attention_output_norm.weight"),
    False: ("post_feedforward_layernorm.weight", "mlp_output_norm.weight"),
}


@cache
def parameter_table(model: Architecture) -> tuple[TableEntry, ...]:
    vocab_shape, final_norm = (model.vocab, model.hidden), "decoder.final_layernorm.weight"
    embedding = single_tensor(model.embedding_name, vocab_shape, Split.VOCAB, EMBEDDING)
    entries = [replace(embedding, sglang="model.embed_tokens.weight")]
    for number, layer in enumerate(model.layers):
        for block in layer.blocks:
            entries += block.entries(number)
        for block in layer.blocks if layer.output_norms else ():
            stored, megatron = _OUTPUT_NORMS[block.mixes_tokens]
            entries.append(single_tensor(stored, (model.hidden,), Split.NONE, megatron, number))
    entries.append(
        single_tensor(f"model.{model.final_norm_module}.weight", (model.hidden,), Split.NONE, final_norm)
    )
    if not model.tied:
        entries.append(single_tensor("lm_head.weight", vocab_shape, Split.VOCAB, OUTPUT))
    for name, shape in model.tower:
        relative = name.removeprefix("model.")
        served = relative.replace("attn.qkv.", "attn.qkv_proj.")
        entries.append(TableEntry({name: shape}, Split.NONE, TOWER + relative, served))
    return tuple(entries)


def router_biases(model: Architecture) -> dict[int, str]:
    """The names of the routers' biases, by layer. They are untrained, so each rank loads them itself."""
    names = {number: block.bias_name(number) for number, block in model.by_layer(Experts).items()}
    return {number: name for number, name in names.items() if name}


def router_bias_names(model: Architecture) -> dict[str, str]:
    """The name of each router's bias in transformers' model, by its name in the checkpoint."""
    names = model.experts.names if model.experts else ExpertNames()
    return {name: name.replace(names.block, names.module, 1) for name in router_biases(model).values()}


def parameter_count(model: Architecture) -> int:
    return sum(math.prod(shape) for entry in parameter_table(model) for shape in entry.tensors.values())
