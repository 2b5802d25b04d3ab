"""A model as its family describes it: an embedding, layers made of blocks, a norm and a head."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import Any

from megarl.models.blocks import Block
from megarl.models.blocks.attention import Attention
from megarl.models.blocks.delta_net import DeltaNet
from megarl.models.blocks.experts import Experts
from megarl.models.blocks.latent import LatentAttention
from megarl.models.blocks.mlp import DenseMLP
from megarl.models.blocks.rope import longest_context
from megarl.models.fields import Fields

SoftmaxAttention = Attention | LatentAttention


@dataclass(frozen=True)
class Layer:
    attention: SoftmaxAttention | DeltaNet
    mlp: DenseMLP | Experts
    output_norms: bool = False  # each block's output is normalised before it is added

    @property
    def blocks(self) -> tuple[Block, Block]:
        return self.attention, self.mlp


class Embedding(Enum):
    """How SGLang holds a family's embedding."""

    SPLIT = auto()  # over the ranks that share attention
    WHOLE_UNDER_ATTENTION_DP = auto()
    WHOLE_AND_UNPADDED = auto()


@dataclass(frozen=True)
class Serving:
    """What SGLang 1.0.1 makes of a family."""

    ignores: str | None = None  # fields with which it would compute another model
    differs: str | None = (
        None  # a small difference that no field can remove, which importance weights correct
    )
    ignores_windows: bool = True
    has_attention_dp: bool = False
    # The endings of parameters from which it derives others as it loads. They must pass its loader.
    by_name: tuple[str, ...] = ()
    omits: str = ""  # a part of the checkpoint's names that its parameters' names lack
    embedding: Embedding = Embedding.SPLIT
    fields: tuple[tuple[str, Any], ...] = ()  # which it needs in config.json


@dataclass(frozen=True)
class Architecture:
    layers: tuple[Layer, ...]
    hidden: int
    vocab: int
    tied: bool  # the head is the embedding
    norm_eps: float
    context: int  # the most tokens in a sequence
    centred_norms: bool = False  # they multiply by 1 + weight
    embedding_scale: float = 1.0
    untrained: tuple[str, ...] = ()  # how the keys of a vision tower and the like begin
    sglang: Serving = Serving()

    @classmethod
    def of(cls, fields: Fields, layers: Sequence[Layer], **others: Any) -> "Architecture":
        return cls(
            layers=tuple(layers),
            hidden=fields.hidden_size,
            vocab=fields.vocab_size,
            tied=fields.tie_word_embeddings,
            norm_eps=fields.rms_norm_eps,
            context=longest_context(fields),
            **others,
        )

    @cached_property
    def blocks(self) -> tuple[Block, ...]:
        """Each distinct one once."""
        return tuple(dict.fromkeys(block for layer in self.layers for block in layer.blocks))

    @cached_property
    def attentions(self) -> tuple[SoftmaxAttention, ...]:
        return tuple(block for block in self.blocks if isinstance(block, SoftmaxAttention))

    @property
    def attention(self) -> SoftmaxAttention:
        """The first. Megatron gives all layers the same heads."""
        return self.attentions[0]

    @property
    def windows(self) -> tuple[int, ...]:
        return tuple(sorted({block.window for block in self.attentions if block.window}))

    @property
    def experts(self) -> Experts | None:
        """Of the layers that have any. Megatron gives them all the same."""
        return next((block for block in self.blocks if isinstance(block, Experts)), None)

    @property
    def delta_net(self) -> DeltaNet | None:
        return next((block for block in self.blocks if isinstance(block, DeltaNet)), None)


def prediction_layers(fields: Fields) -> tuple[str, ...]:
    """For `untrained`, where multi-token prediction is stored as further layers."""
    first, count = fields.num_hidden_layers, fields.raw.get("num_nextn_predict_layers")
    count = count or fields.get("num_mtp_layers") or 1
    return tuple(f"model.layers.{number}." for number in range(first, first + count))
