"""The parameter table. Loading, engine sync, checkpoints and export are all derived from it."""

import math
from dataclasses import replace
from functools import cache

from megarl.models.architecture import Architecture
from megarl.models.entries import TOWER, Constant, Split, TableEntry, single_tensor

EMBEDDING = "embedding.word_embeddings.weight"
OUTPUT = "output_layer.weight"
SCORE = "score.weight"  # a reward model's head, in the checkpoint
_OUTPUT_NORMS = {  # in the checkpoint and in Megatron, by whether the block mixes tokens
    True: ("post_attention_layernorm.weight", "attention_output_norm.weight"),
    False: ("post_feedforward_layernorm.weight", "mlp_output_norm.weight"),
}


@cache
def parameter_table(model: Architecture) -> tuple[TableEntry, ...]:
    vocab_shape, final_norm = (model.vocab, model.hidden), "decoder.final_layernorm.weight"
    embedding = single_tensor(model.embedding_name, vocab_shape, Split.VOCAB, EMBEDDING)
    entries = [replace(embedding, sglang="model.embed_tokens.weight")]
    entries += [entry for block in model.blocks for entry in block.input_entries()]
    for number, layer in enumerate(model.layers):
        for block in layer.blocks:
            entries += block.entries(number)
        for block in layer.main_blocks if layer.output_norms else ():
            stored, megatron = _OUTPUT_NORMS[block.mixes_tokens]
            entries.append(single_tensor(stored, (model.hidden,), Split.NONE, megatron, number))
    entries.append(
        single_tensor(f"model.{model.final_norm_module}.weight", (model.hidden,), Split.NONE, final_norm)
    )
    if model.scores:
        entries.append(single_tensor(SCORE, (1, model.hidden), Split.NONE, "value_head.weight"))
    elif not model.tied:
        entries.append(single_tensor("lm_head.weight", vocab_shape, Split.VOCAB, OUTPUT))
    for name, shape in model.tower:
        relative = name.removeprefix("model.")
        served = relative.replace("attn.qkv.", "attn.qkv_proj.")
        entries.append(TableEntry({name: shape}, Split.NONE, TOWER + relative, served))
    return tuple(entries)


@cache
def constants(model: Architecture) -> tuple[Constant, ...]:
    found: list[Constant] = []
    for number, layer in enumerate(model.layers):
        found += (constant for block in layer.blocks for constant in block.constants(number))
        if layer.scaled:
            name = f"model.layers.{number}.layer_scalar"
            found.append(Constant(name, (1,), number, "output_scale", name))
    return tuple(found)


def parameter_count(model: Architecture) -> int:
    return sum(math.prod(shape) for entry in parameter_table(model) for shape in entry.tensors.values())
