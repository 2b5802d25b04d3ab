"""A model as its family describes it: an embedding, layers made of blocks, a norm and a head."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import Any, TypeVar

from megarl.models.blocks.base import Block, RecurrentBlock, SoftmaxAttention
from megarl.models.blocks.experts import Experts
from megarl.models.blocks.per_layer_input import PerLayerInput
from megarl.models.blocks.rope import longest_context
from megarl.models.entries import Shape
from megarl.models.fields import Fields

_Kind = TypeVar("_Kind", bound=Block)


@dataclass(frozen=True, init=False)
class Layer:
    """A transformer layer: a block that mixes tokens, an MLP, or both, and perhaps a third block.

    Each block adds to the residual stream.
    """

    blocks: tuple[Block, ...]
    output_norms: bool  # the outputs of the first two blocks are normalised before they are added
    scaled: bool  # a constant multiplies the residual stream after the last block

    def __init__(self, *blocks: Block, output_norms: bool = False, scaled: bool = False) -> None:
        vars(self).update(blocks=blocks, output_norms=output_norms, scaled=scaled)
        assert [block.mixes_tokens for block in self.main_blocks] in ([True], [False], [True, False])

    @property
    def main_blocks(self) -> tuple[Block, ...]:
        """The blocks for which Megatron's layer has a slot."""
        return tuple(block for block in self.blocks if not block.follows_mlp)

    @property
    def mlp(self) -> Block | None:
        """The dense MLP or the experts."""
        return next((block for block in self.main_blocks if not block.mixes_tokens), None)


class EmbeddingSharding(Enum):
    """How SGLang shards a family's embedding."""

    SPLIT = auto()  # over the attention TP ranks
    WHOLE_UNDER_ATTENTION_DP = auto()
    WHOLE_AND_UNPADDED = auto()


@dataclass(frozen=True)
class Serving:
    """How SGLang 1.0.1 serves a model family: its limits, and where it departs from the checkpoint."""

    ignores: str | None = None  # config fields that SGLang ignores, so that it would compute another model
    differs: str | None = None  # a small, unavoidable numerical difference, which importance weights correct
    ignores_windows: bool = True
    has_attention_dp: bool = False
    has_fp8: bool = True
    serves_adapters: bool = True  # else all of an adapter is merged into the weights that it gets
    cpu_attention: str = "torch_native"  # the attention back end on a CPU
    own_buffers: tuple[str, ...] = ()  # suffixes of constant buffers that it fills itself
    unread: tuple[tuple[str, Shape], ...] = ()  # tensors that it allocates and never reads; they get zeros
    # Suffixes of parameters that must go through SGLang's loader, which derives other weights from them.
    by_name: tuple[str, ...] = ()
    omits: str = ""  # a part of the checkpoint's tensor names that SGLang's parameter names leave out
    embedding: EmbeddingSharding = EmbeddingSharding.SPLIT
    fields: tuple[tuple[str, Any], ...] = ()  # extra fields that SGLang needs in config.json
    # It reads rope only as transformers 4 wrote it, and would silently take a rope_theta of 10,000.
    needs_old_rope_fields: bool = False


@dataclass(frozen=True)
class Architecture:
    """A model's structure and sizes, without its weights."""

    layers: tuple[Layer, ...]
    hidden: int
    vocab: int
    tied: bool  # the output head shares the embedding's weight
    norm_eps: float
    context: int  # the maximum sequence length
    centred_norms: bool = False  # the norms multiply by 1 + weight
    embedding_scale: float = 1.0
    logit_cap: float | None = None  # the logits become `cap * tanh(logits / cap)`
    scores: bool = False  # it is a reward model, whose head gives one number
    embedding_module: str = "embed_tokens"  # the checkpoint's names in the trunk
    final_norm_module: str = "norm"
    untrained: tuple[str, ...] = ()  # key prefixes of tensors that are not trained, such as a vision tower's
    tower: tuple[tuple[str, Shape], ...] = ()  # the vision tower's tensors, if `train.freeze_vision` is off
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

    @property
    def embedding_name(self) -> str:
        return f"model.{self.embedding_module}.weight"

    @cached_property
    def blocks(self) -> tuple[Block, ...]:
        """The distinct blocks, in order of first use."""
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
    def key_sources(self) -> frozenset[int]:
        """The layers whose keys and values later layers read."""
        return frozenset(block.keys_from for block in self.attentions if block.keys_from is not None)

    @cached_property
    def per_layer_input(self) -> PerLayerInput | None:
        return next((block for block in self.blocks if isinstance(block, PerLayerInput)), None)

    @cached_property
    def experts(self) -> Experts | None:
        experts = [block for block in self.blocks if isinstance(block, Experts)]
        assert len(experts) <= 1, "EP and the routes column need the same experts in all layers"
        return experts[0] if experts else None


def prediction_layers(fields: Fields) -> tuple[str, ...]:
    """The key prefixes of multi-token prediction layers stored after the last layer, for `untrained`."""
    first, count = fields.num_hidden_layers, fields.raw.get("num_nextn_predict_layers")
    count = count or fields.get("num_mtp_layers") or fields.raw.get("num_mtp_modules") or 1
    return tuple(f"model.layers.{number}." for number in range(first, first + count))
