"""A model as its family describes it: an embedding, layers made of blocks, a norm and a head."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import Any, TypeVar

from megarl.models.blocks.base import Block, RecurrentBlock, SoftmaxAttention
from megarl.models.blocks.experts import Experts
from megarl.models.blocks.rope import longest_context
from megarl.models.fields import Fields

_Kind = TypeVar("_Kind", bound=Block)


@dataclass(frozen=True, init=False)
class Layer:
    """A block that mixes tokens, an MLP, or the two in that order. Each adds its output to the residual."""

    blocks: tuple[Block, ...]
    output_norms: bool  # each block's output is normalised before it is added

    def __init__(self, *blocks: Block, output_norms: bool = False) -> None:
        assert [block.mixes_tokens for block in blocks] in ([True], [False], [True, False])
        vars(self).update(blocks=blocks, output_norms=output_norms)

    @property
    def mlp(self) -> Block | None:
        """The dense MLP or the experts."""
        return None if self.blocks[-1].mixes_tokens else self.blocks[-1]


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

    def by_layer(self, kind: Callable[..., _Kind]) -> dict[int, _Kind]:
        """The blocks of one kind, by the number of their layer."""
        numbered = ((number, block) for number, layer in enumerate(self.layers) for block in layer.blocks)
        return {number: block for number, block in numbered if isinstance(block, kind)}  # type: ignore[arg-type, misc]

    @cached_property
    def attentions(self) -> tuple[SoftmaxAttention, ...]:
        return tuple(block for block in self.blocks if isinstance(block, SoftmaxAttention))

    @cached_property
    def recurrent_blocks(self) -> tuple[RecurrentBlock, ...]:
        return tuple(block for block in self.blocks if isinstance(block, RecurrentBlock))

    @property
    def windows(self) -> tuple[int, ...]:
        return tuple(sorted({block.window for block in self.attentions if block.window}))

    @cached_property
    def experts(self) -> Experts | None:
        found = [block for block in self.blocks if isinstance(block, Experts)]
        assert len(found) <= 1, (
            "expert parallelism and the column of routes need the same experts in all layers"
        )
        return found[0] if found else None


def prediction_layers(fields: Fields) -> tuple[str, ...]:
    """For `untrained`, where multi-token prediction is stored as further layers."""
    first, count = fields.num_hidden_layers, fields.raw.get("num_nextn_predict_layers")
    count = count or fields.get("num_mtp_layers") or 1
    return tuple(f"model.layers.{number}." for number in range(first, first + count))
