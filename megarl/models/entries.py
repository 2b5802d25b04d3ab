"""Entries of the parameter table: which checkpoint tensors make up a parameter, and how TP shards it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

Shape = tuple[int, ...]
INPUT = "embedding."  # the prefix of the parameters that precede the first layer in Megatron
TOWER = "tower."  # the prefix of a trained vision tower's parameters in Megatron


class Split(Enum):
    """How tensor parallelism shards a parameter."""

    NONE = auto()  # replicated
    VOCAB = auto()  # by rows, after padding
    QKV = auto()  # by heads, in an order that differs between Megatron and SGLang
    ROWS = auto()  # each tensor by rows; a rank's parts are concatenated
    COLUMNS = auto()


@dataclass(frozen=True)
class TableEntry:
    """A fused parameter and its name in each library. Megatron's names are relative to the layer, if any."""

    tensors: Mapping[str, Shape]  # the checkpoint tensors that are fused
    split: Split
    megatron: str  # with Megatron's local layer spec
    sglang: str
    te: str | None = None  # the name with Transformer Engine, if it differs; `{}` is a local expert index
    transformers: str | None = None  # the name in transformers, if it fuses or renames the tensors
    layer: int | None = None
    expert: int | None = None  # all but Transformer Engine stack a layer's experts along a first axis
    kv_heads: int = 0  # for `Split.QKV`, whose tensors may lack the values, or the keys too
    head_dim: int = 0
    sections: tuple[int, ...] = ()  # sizes of row ranges of the first tensor that TP shards separately
    takes_adapter: bool = True  # if it is linear
    # Tensors that SGLang keeps outside the parameter `sglang`, each with the name of its parameter.
    sglang_apart: Mapping[str, str] = field(default_factory=dict)
    # Checkpoints, transformers and SGLang's loader know only the stack of all experts. They transpose it.
    only_stacked: bool = False

    @property
    def axis(self) -> int:
        return int(self.split is Split.COLUMNS)

    @property
    def is_linear(self) -> bool:
        """Whether this is a matrix inside a layer."""
        return self.layer is not None and all(len(shape) == 2 for shape in self.tensors.values())

    @property
    def is_gate_up(self) -> bool:
        """Whether this is an expert's fused gate and up projection."""
        return str(self.transformers).endswith("experts.gate_up_proj")

    @property
    def is_in_tower(self) -> bool:
        return self.megatron.startswith(TOWER)

    @property
    def is_router(self) -> bool:
        return self.megatron == "mlp.router.weight"

    @property
    def is_in_attention(self) -> bool:
        """Whether this belongs to a block that mixes tokens, which includes a delta net."""
        return self.megatron.startswith("self_attention.")

    def module_of(self, tensor: str) -> str:
        """transformers' name for the tensor's module, or for the parameter that stacks a layer's experts."""
        return (self.transformers or tensor).removesuffix(".weight")


@dataclass(frozen=True)
class Constant:
    """A small tensor that is not trained, and so has no table entry. Each rank reads it, in fp32."""

    name: str  # in the checkpoint, and for SGLang's loader
    shape: Shape
    layer: int
    megatron: str  # the path of an attribute in the layer
    transformers: str  # a buffer's name


def single_tensor(
    name: str, shape: Shape, split: Split, megatron: str, layer: int | None = None, te: str | None = None
) -> TableEntry:
    """A parameter that is one checkpoint tensor, whose name SGLang keeps. In a layer, `name` is relative."""
    name = name if layer is None else f"model.layers.{layer}.{name}"
    return TableEntry({name: shape}, split, megatron, name, te=te, layer=layer)
