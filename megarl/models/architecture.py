"""A model as its family describes it: an embedding, layers made of blocks, a norm and a head."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from megarl.models.blocks import Block
from megarl.models.blocks.attention import Attention
from megarl.models.blocks.experts import Experts
from megarl.models.blocks.mlp import DenseMLP
from megarl.models.blocks.rope import longest_context
from megarl.models.fields import Fields


@dataclass(frozen=True)
class Layer:
    attention: Attention
    mlp: DenseMLP | Experts

    @property
    def blocks(self) -> tuple[Block, Block]:
        return self.attention, self.mlp


@dataclass(frozen=True)
class Architecture:
    layers: tuple[Layer, ...]
    hidden: int
    vocab: int
    tied: bool  # the head is the embedding
    norm_eps: float
    context: int  # the most tokens in a sequence
    sglang_ignores: str | None = None  # fields with which SGLang 1.0.1 would compute another model

    @classmethod
    def of(cls, fields: Fields, layers: Sequence[Layer], sglang_ignores: str | None = None) -> "Architecture":
        return cls(
            layers=tuple(layers),
            hidden=fields.hidden_size,
            vocab=fields.vocab_size,
            tied=fields.tie_word_embeddings,
            norm_eps=fields.rms_norm_eps,
            context=longest_context(fields),
            sglang_ignores=sglang_ignores,
        )

    @cached_property
    def blocks(self) -> tuple[Block, ...]:
        """Each distinct one once."""
        return tuple(dict.fromkeys(block for layer in self.layers for block in layer.blocks))

    @property
    def attention(self) -> Attention:
        """The first layer's. Megatron gives all layers the same heads."""
        return self.layers[0].attention

    @property
    def experts(self) -> Experts | None:
        """Of the layers that have any. Megatron gives them all the same."""
        return next((block for block in self.blocks if isinstance(block, Experts)), None)
