"""Gemma 4's per-layer embeddings: each layer gets a small input of its own from the token."""

from collections.abc import Iterator
from dataclasses import dataclass

from megarl.models.blocks.base import Block, PassSize
from megarl.models.entries import INPUT, Split, TableEntry, single_tensor


@dataclass(frozen=True)
class PerLayerInput(Block):
    """Adds `norm(up(gelu(gate(x)) * input))`. Its matrices are small, and whole on every TP rank.

    The input is a row of a second embedding, plus a normalised projection of the token's usual embedding.
    """

    hidden: int
    width: int  # of one layer's input
    layers: int
    vocab: int

    mixes_tokens = False
    follows_mlp = True
    norm = "post_per_layer_input_norm"

    def input_entries(self) -> Iterator[TableEntry]:
        widths = self.layers * self.width
        for stored, megatron, shape, split in (
            ("embed_tokens_per_layer", "table.word_embeddings", (self.vocab, widths), Split.VOCAB),
            ("per_layer_model_projection", "projection", (widths, self.hidden), Split.NONE),
            ("per_layer_projection_norm", "norm", (self.width,), Split.NONE),
        ):
            yield single_tensor(f"model.{stored}.weight", shape, split, f"{INPUT}per_layer.{megatron}.weight")

    def entries(self, layer: int) -> Iterator[TableEntry]:
        for stored, megatron, shape in (
            ("per_layer_input_gate", "gate", (self.width, self.hidden)),
            ("per_layer_projection", "up", (self.hidden, self.width)),
            (self.norm, "norm", (self.hidden,)),
        ):
            yield single_tensor(
                f"{stored}.weight", shape, Split.NONE, f"third_block.{megatron}.weight", layer
            )

    def tp_problem(self, tp: int) -> str | None:
        return None

    @property
    def products_per_token(self) -> int:
        """With this layer's share of the embedding's projection."""
        return 3 * self.width * self.hidden

    def kept_activations(self, size: PassSize) -> float:
        return size.normed_input(self.hidden) + (6 + size.norm_copies) * size.stream_tokens * self.width

    def working_activations(self, size: PassSize) -> float:
        """The gradients of all layers' inputs."""
        return size.stream_tokens * self.layers * self.width
