"""The rows of the parameter table: which checkpoint tensors make up a parameter, and how TP splits it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

Shape = tuple[int, ...]


class Split(Enum):
    NONE = auto()  # every rank holds it whole
    VOCAB = auto()  # by rows, after padding
    QKV = auto()  # by heads, in an order that depends on the program
    ROWS = auto()  # each tensor by rows; a rank's parts are concatenated
    COLUMNS = auto()


@dataclass(frozen=True)
class TableEntry:
    """One fused parameter. Megatron's names for those in a layer are relative to the layer."""

    tensors: Mapping[str, Shape]  # in the checkpoint
    split: Split
    megatron: str  # with the local layer spec
    sglang: str
    te: str | None = None  # if Transformer Engine's spec has another name; `{}` is an expert's local number
    transformers: str | None = None  # if transformers fuses the tensors too
    layer: int | None = None
    expert: int | None = None  # all but Transformer Engine stack a layer's experts along a first axis
    kv_heads: int = 0  # for `Split.QKV`
    sections: tuple[int, ...] = ()  # runs of the first tensor's rows, each of which TP splits by itself
    sglang_apart: Mapping[str, str] = field(
        default_factory=dict
    )  # tensors that it keeps in another parameter

    @property
    def axis(self) -> int:
        return int(self.split is Split.COLUMNS)

    @property
    def is_router(self) -> bool:
        return self.megatron == "mlp.router.weight"

    @property
    def is_in_attention(self) -> bool:
        """Of any kind, a delta net's too."""
        return self.megatron.startswith("self_attention.")


def single_tensor(
    name: str, shape: Shape, split: Split, megatron: str, layer: int | None = None, te: str | None = None
) -> TableEntry:
    """A parameter that is one checkpoint tensor, whose name SGLang keeps. In a layer, `name` is relative."""
    name = name if layer is None else f"model.layers.{layer}.{name}"
    return TableEntry({name: shape}, split, megatron, name, te=te, layer=layer)
