"""The parts of a layer. A block is a frozen dataclass that says all that megarl needs to know of its part.

Blocks import Megatron only when it is built, so `megarl check` can use them where Megatron does not load.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from megarl.distributed.layout import Layout
from megarl.models.entries import Entry

if TYPE_CHECKING:
    from megarl.models.fusions import Fusions


@dataclass(frozen=True)
class PassSize:
    """One rank's part of a micro-batch, for counting activations."""

    layout: Layout
    tokens: float  # of this CP rank
    key_copies: float  # on a CPU, each branch of a forest keeps the keys and values of its whole path
    norm_copies: int  # of its input, which a norm keeps beside its output
    delta_rule_copies: float = 0  # of its values, which is about what the delta rule keeps
    output_copies: int = 2  # of attention's; on a CPU, it is kept before and after it is put in order

    @property
    def stream_tokens(self) -> float:
        """Between blocks, sequence parallelism divides the tokens further."""
        return self.tokens / (self.layout.tp if self.layout.sequence else 1)

    def normed_input(self, hidden: int) -> float:
        return (1 + self.norm_copies) * self.stream_tokens * hidden


class Block(Protocol):
    """It includes the norm before it. The local engine's side of a block is in `engines/local/blocks.py`."""

    def entries(self, layer: int) -> Iterator[Entry]:
        """Its rows of the parameter table."""

    def megatron_settings(self, te: bool, fusions: "Fusions") -> dict[str, Any]:
        """Fields of Megatron's `TransformerConfig`, which all layers share."""

    def megatron_modules(self, te: bool) -> dict[str, Any]:
        """Fields of Megatron's `TransformerLayerSubmodules`."""

    def training_problem(self, layout: Layout) -> str | None:
        """Why Megatron cannot divide it so."""

    def serving_problem(self, tp: int) -> str | None:
        """Why SGLang cannot. The text follows `rollout.tp=N`."""

    @property
    def products_per_token(self) -> int:
        """Multiplications in a forward pass: the weights that a token meets."""

    @property
    def products_per_pair(self) -> int:
        """The same for a token and one that it sees."""

    def kept_activations(self, size: PassSize) -> float:
        """The numbers that its forward pass keeps for the backward pass."""

    def working_activations(self, size: PassSize) -> float:
        """The most that its backward pass holds beyond those."""

    def cached_per_token(self, tp: int) -> int:
        """The numbers in an engine rank's KV cache."""
