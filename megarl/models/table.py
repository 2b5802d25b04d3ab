"""The parameter table. Loading, engine sync, checkpoints and export are all derived from it."""

import math
from functools import cache

from megarl.models.architecture import Architecture
from megarl.models.entries import Entry, Split, single_tensor

EMBEDDING = "embedding.word_embeddings.weight"
OUTPUT = "output_layer.weight"
_OUTPUT_NORMS = {
    "post_attention_layernorm.weight": "attention_output_norm.weight",
    "post_feedforward_layernorm.weight": "mlp_output_norm.weight",
}


@cache
def parameter_table(model: Architecture) -> tuple[Entry, ...]:
    words, final_norm = (model.vocab, model.hidden), "decoder.final_layernorm.weight"
    entries = [single_tensor("model.embed_tokens.weight", words, Split.VOCAB, EMBEDDING)]
    for number, layer in enumerate(model.layers):
        for block in layer.blocks:
            entries += block.entries(number)
        for stored, megatron in _OUTPUT_NORMS.items() if layer.output_norms else ():
            entries.append(single_tensor(stored, (model.hidden,), Split.NONE, megatron, number))
    entries.append(single_tensor("model.norm.weight", (model.hidden,), Split.NONE, final_norm))
    if not model.tied:
        entries.append(single_tensor("lm_head.weight", words, Split.VOCAB, OUTPUT))
    return tuple(entries)


def router_biases(model: Architecture) -> dict[int, str]:
    """Their names, by layer. Nothing trains them, so every rank reads them from the checkpoint."""
    experts = model.experts
    layers = [number for number, layer in enumerate(model.layers) if layer.mlp == experts]
    return {number: name for number in layers if experts and (name := experts.bias_name(number))}


def parameter_count(model: Architecture) -> int:
    return sum(math.prod(shape) for entry in parameter_table(model) for shape in entry.tensors.values())
