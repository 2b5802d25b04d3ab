"""The base class of all blocks, and of the two kinds that keep a cache: attention and recurrent blocks."""

import importlib
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, Self, TypeVar

from torch import Tensor

from megarl.config.engine import EngineLayout
from megarl.distributed.layout import Layout
from megarl.models.blocks.rope import Rope
from megarl.models.entries import Constant, Shape, TableEntry

_Base = TypeVar("_Base")


@dataclass(frozen=True)
class PassSize:
    """The size of one rank's part of a micro-batch, for estimating activation memory."""

    layout: Layout
    tokens: float  # on this CP rank
    width: int  # bytes per element
    is_fused: bool  # CUDA's bf16 kernels run, which keep less than their torch references
    key_copies: float  # on a CPU, each branch of a prefix tree keeps the keys and values of its whole path
    norm_copies: int  # copies of its input that a norm keeps beside its output

    @property
    def stream_tokens(self) -> float:
        """The tokens of the residual stream, which sequence parallelism divides further."""
        return self.tokens / (self.layout.tp if self.layout.sequence else 1)

    def normed_input(self, hidden: int) -> float:
        return (1 + self.norm_copies) * self.stream_tokens * hidden


class Block(ABC):
    """A part of a layer, with the norm before it. Each subclass is a frozen dataclass of its shapes."""

    mixes_tokens: ClassVar[bool] = True  # true for attention and recurrent blocks, false for MLPs
    follows_mlp: ClassVar[bool] = False  # a third block, which has norms of its own
    works_with_te: ClassVar[bool] = True  # in a model of Transformer Engine's layers
    sglang_derives_weights: ClassVar[bool] = False  # SGLang computes further weights from the loaded ones

    @abstractmethod
    def entries(self, layer: int) -> Iterator[TableEntry]:
        """The block's rows of the parameter table."""

    def input_entries(self) -> Iterator[TableEntry]:
        """Rows for parameters beside the embedding, which all layers with this block share."""
        return iter(())

    def constants(self, layer: int) -> Iterator[Constant]:
        return iter(())

    @abstractmethod
    def tp_problem(self, tp: int) -> str | None:
        """Why the block cannot be split over `tp` ranks. The text follows `parallel.tp=N`."""

    def training_problem(self, layout: Layout) -> str | None:
        problem = self.tp_problem(layout.tp)
        return f"parallel.tp={layout.tp} {problem}" if problem else None

    def serving_problem(self, layout: EngineLayout) -> str | None:
        """Why SGLang cannot split the block. The text follows `rollout.tp=N`."""
        if not self.mixes_tokens or layout.attention_dp == 1:
            return self.tp_problem(layout.tp)
        problem = self.tp_problem(layout.attention_tp)
        return f"/ rollout.attention_dp={layout.attention_dp} {problem}" if problem else None

    @property
    def served_adapters(self) -> set[str]:
        """The block's modules for which SGLang serves a LoRA adapter without merging it."""
        return set()

    @property
    @abstractmethod
    def products_per_token(self) -> int:
        """The multiplications for one token in a forward pass, apart from attention between tokens."""

    @abstractmethod
    def kept_activations(self, size: PassSize) -> float:
        """How many elements the forward pass saves for the backward pass."""

    @abstractmethod
    def working_activations(self, size: PassSize) -> float:
        """The peak number of elements that the backward pass holds beyond the saved ones."""


class SoftmaxAttention(Block):
    """A block that attends to earlier tokens, and so has keys and values in an engine's cache."""

    heads: int
    rope: Rope | None
    window: int | None  # the sliding window, which counts the token itself
    sinks: bool = False  # each head has a learnt score that joins its softmax
    keys_from: int | None = None  # the earlier layer whose keys and values it reads, having none of its own

    @abstractmethod
    def shape(self, tp: int) -> tuple[int, int, int]:
        """The query heads, KV heads and head size on one TP rank."""

    @abstractmethod
    def scaled(self, query: Tensor) -> Tensor:
        """Rescales queries for the attention kernels, which all divide the scores by sqrt(head size)."""

    @property
    @abstractmethod
    def products_per_pair(self) -> int:
        """The multiplications in a forward pass for one pair of a query and a key."""

    def cached_per_token(self, tp: int) -> int:
        """How many numbers a token adds to the KV cache of one SGLang rank."""
        _, kv_heads, head_dim = self.shape(tp)
        return 2 * kv_heads * head_dim  # it also reserves them for a layer that reads another's


class RecurrentBlock(Block):
    """A block with a short convolution, followed by a recurrence over a state of fixed size."""

    taps: int  # the convolution's kernel size
    head_groups: int  # the most parts into which the heads can be split

    @property
    @abstractmethod
    def sections(self) -> tuple[int, ...]:
        """The convolution's channels, in ranges that are each divided among the heads."""

    @property
    def channels(self) -> int:
        return sum(self.sections)

    @property
    @abstractmethod
    def state_shape(self) -> Shape:
        """The shape of one sequence's state."""

    @abstractmethod
    def part(self, parts: int) -> Self:
        """The block with only one of `parts` equal shares of the heads."""

    def scanned_part(self, layout: Layout) -> Self:
        """The part that one training rank scans."""
        local = self.part(layout.tp)
        return local.part(math.gcd(local.head_groups, layout.cp))

    def state_bytes(self, width: int) -> int:
        """The bytes that an engine keeps for a sequence: the fp32 state and the convolution's last inputs."""
        return 4 * math.prod(self.state_shape) + width * (self.taps - 1) * self.channels


def implementation(block: Block, module_name: str, base: type[_Base]) -> type[_Base]:
    """The subclass of `base` that a module in the block's own package defines."""
    module = importlib.import_module(f"{type(block).__module__}.{module_name}")
    classes = (value for value in vars(module).values() if isinstance(value, type))
    return next(cls for cls in classes if cls.__module__ == module.__name__ and issubclass(cls, base))
