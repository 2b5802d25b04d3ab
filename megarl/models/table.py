"""The parameter table. Loading, engine sync, checkpoints and export are all derived from it."""

from functools import cache

from megarl.models.architecture import Architecture
from megarl.models.entries import Entry, Split, single_tensor

EMBEDDING = "embedding.word_embeddings.weight"
OUTPUT = "output_layer.weight"


@cache
def parameter_table(model: Architecture) -> tuple[Entry, ...]:
    words, final_norm = (model.vocab, model.hidden), "decoder.final_layernorm.weight"
    entries = [single_tensor("model.embed_tokens.weight", words, Split.VOCAB, EMBEDDING)]
    for number, layer in enumerate(model.layers):
        for block in layer.blocks:
            entries += block.entries(number)
    entries.append(single_tensor("model.norm.weight", (model.hidden,), Split.NONE, final_norm))
    if not model.tied:
        entries.append(single_tensor("lm_head.weight", words, Split.VOCAB, OUTPUT))
    return tuple(entries)
