"""Which of a checkpoint's tensors have an adapter, and where its factors live.

A tensor `W` gains `scale * B A`. The factor on the side that TP splits is split with it, and the other is
whole, so an adapter's placement follows from its base's. As in PEFT, an expert's gate and up share one `A`.
"""

import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from megarl.models.architecture import Architecture
from megarl.models.entries import Shape, Split, TableEntry
from megarl.models.placement import Piece, Placement, Shard, ShardOwners
from megarl.models.table import parameter_table

A, B = "_lora_A", "_lora_B"  # what a factor's name adds to that of its base, as a tensor or a parameter
PEFT_CONFIG, PEFT_PREFIX = "adapter_config.json", "base_model.model."  # its file, and how its keys begin
_TOLERABLE_ROUNDING = 0.02  # of an update's norm
MERGED = "_merged"  # likewise, for the base with its update added


def linear_entries(model: Architecture) -> list[TableEntry]:
    """Those that can have an adapter: the matrices inside layers."""
    return [
        entry
        for entry in parameter_table(model)
        if entry.layer is not None and all(len(shape) == 2 for shape in entry.tensors.values())
    ]


def module_of(entry: TableEntry, tensor: str) -> str:
    """transformers' name for the module, or for the parameter that stacks a layer's experts."""
    return (entry.transformers or tensor).removesuffix(".weight")


class AttachedAdapter(Protocol):
    """An adapter's parameters in this rank's Megatron model."""

    def load(self) -> None:
        """Gives the factors their initial values."""

    def merged(self, base: str, dtype: torch.dtype | None = None) -> Tensor:
        """The shard named `base`, with its update added."""

    def rounding(self) -> dict[str, float]:
        """The sums of `rounding_of` over this rank's adapted shards."""

    def as_at_the_start(self) -> AbstractContextManager[None]:
        """Inside the context, the model computes as it did before training."""


@dataclass(frozen=True, eq=False)
class Adapter(ABC):
    """The shapes and placements of a LoRA adapter, which sync and checkpoints need. `lora/` has the rest."""

    model: Architecture
    targets: frozenset[str]  # tensors of the checkpoint
    rank: int
    alpha: float
    gate_up_rank: int  # of the experts' joint gate and up, whose scale is that of the rest
    seed: int = 0
    start: Mapping[str, Tensor] = field(default_factory=dict)  # the factors, if they come from a file
    chat_template: str | None = None  # that those factors were trained with, if it is not the base's

    @abstractmethod
    def attach(self, stages: Sequence[Any], shards: Sequence[Shard]) -> AttachedAdapter:
        """Adds the factors to this rank's Megatron model, and freezes the base."""

    @abstractmethod
    def write(
        self,
        factors: Mapping[str, Tensor],
        base: str,
        folder: Path,
        is_wrapped: bool = False,
        chat_template: str | None = None,
    ) -> None:
        """Saves the whole `factors`, for the model at the address `base`.

        If the text model `is_wrapped` in one that sees images, the names are those of the whole model.
        `chat_template` is the one that the adapter was trained with, if that is not the base's.
        """

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    @cached_property
    def entries(self) -> dict[str, TableEntry]:
        """Those with a target, by each of their tensors."""
        adapted = (each for each in linear_entries(self.model) if not self.targets.isdisjoint(each.tensors))
        return {tensor: entry for entry in adapted for tensor in entry.tensors}

    def rank_of(self, entry: TableEntry) -> int:
        return self.gate_up_rank if entry.expert is not None and len(entry.tensors) > 1 else self.rank

    def owners(self, entry: TableEntry) -> list[str]:
        """Its tensors that have an `A` of their own."""
        targets = [tensor for tensor in entry.tensors if tensor in self.targets]
        return targets if entry.expert is None else targets[:1]

    @cached_property
    def table(self) -> tuple[TableEntry, ...]:
        """A row for each factor, as the parameter table has for the base."""
        return tuple(self._rows())

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        return {name: shape for entry in self.table for name, shape in entry.tensors.items()}

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    @property
    def digest(self) -> str | None:
        """Of the file that it starts from, if any."""
        digest = hashlib.sha256(repr(self.scale).encode())
        for name in sorted(self.start):
            digest.update(name.encode() + self.start[name].numpy().tobytes())
        return digest.hexdigest()[:16] if self.start else None

    def factor_shards(self, shard: Shard) -> list[Shard]:
        """A parameter's `A` and `B`, if it has any.

        `A` has the ranks of its tensors one after another. In `B`, other tensors' rows are padding.
        """
        if not (shard.pieces and shard.pieces[0].tensor in self.entries):
            return []
        entries = {piece.expert: self.entries[piece.tensor] for piece in shard.pieces}
        entry, (*stack, rows, columns) = self.entries[shard.pieces[0].tensor], shard.shape
        rank, factor = self.rank_of(entry), A if shard.axis else B
        split = tuple(p._replace(tensor=p.tensor + factor) for p in shard.pieces if p.tensor in self.targets)
        owners = [
            (expert, *owner) for expert, each in entries.items() for owner in enumerate(self.owners(each))
        ]
        if shard.axis:
            of_a, of_b = split, tuple(Piece(name + B, 0, rows, 0, expert) for expert, _, name in owners)
        else:
            of_a, of_b = (
                tuple(Piece(name + A, 0, rank, n * rank, expert) for expert, n, name in owners),
                split,
            )
        return [
            Shard(shard.name + A, (*stack, len(self.owners(entry)) * rank, columns), shard.axis, of_a),
            Shard(shard.name + B, (*stack, rows, rank), 0, of_b),
        ]

    def beside(self, base: Placement) -> Placement:
        """The base's shards, the factors, and the merged form of each adapted shard."""

        def extended(shard: Shard) -> list[Shard]:
            factors = self.factor_shards(shard)
            merged = replace(shard.of_variant(MERGED), name=shard.name + MERGED)
            return [shard, *factors, merged] if factors else [shard]

        return base.rebuilt(extended)

    def whole(self, ranks: Sequence[int], tensors: Collection[str] | None = None) -> Placement:
        """The factors, or those of some tensors, whole on each of `ranks`."""
        shards = [
            Shard(name, shape, entry.axis, (Piece(name, 0, shape[entry.axis], 0, None),))
            for entry in self.table
            for name, shape in entry.tensors.items()
            if tensors is None or name.removesuffix(A).removesuffix(B) in tensors
        ]
        return Placement((ShardOwners(tuple(shards), tuple(ranks)),))

    def merging(self, target: Placement, unmerged: Collection[str] = (), only: bool = False) -> Placement:
        """Asks for adapted tensors with their updates, but for those `unmerged`. `only` drops the rest."""

        merged = self.entries.keys() - set(unmerged)

        def asked_for(shard: Shard) -> list[Shard]:
            if any(not merged.isdisjoint(span.tensors) for span in shard.spans):
                return [shard.of_variant(MERGED)]
            return [] if only else [shard]

        return target.rebuilt(asked_for)

    def initial(self, factor: str) -> Tensor:
        """Whole, and so the same at every layout. As in PEFT, `A` is uniform and `B` is zero."""
        if self.start:
            return self.start[factor]
        values = torch.zeros(self.shapes[factor])
        if factor.endswith(A):
            digest = hashlib.sha256(f"{self.seed} {factor}".encode()).digest()
            generator = torch.Generator().manual_seed(int.from_bytes(digest[:7]))
            bound = 1 / math.sqrt(values.shape[1])
            values.uniform_(-bound, bound, generator=generator)
        return values

    def _rows(self) -> Iterator[TableEntry]:
        for tensor, entry in self.entries.items():
            (rows, columns), rank = entry.tensors[tensor], self.rank_of(entry)
            is_by_rows = entry.split in (Split.ROWS, Split.QKV)
            if tensor in self.owners(entry):
                split = Split.COLUMNS if entry.axis else Split.NONE
                yield replace(entry, tensors={tensor + A: (rank, columns)}, split=split)
            if tensor in self.targets:
                split = Split.ROWS if is_by_rows else Split.NONE
                yield replace(entry, tensors={tensor + B: (rows, rank)}, split=split)


def rounding_of(base: Tensor, update: Tensor) -> dict[str, float]:
    """The squared norms of an fp32 `update`, and of the error that merging it into `base`'s dtype makes."""
    kept = (base.float() + update).to(base.dtype).float() - base.float()
    is_exact = base.dtype == torch.float32
    return {
        "error": 0 if is_exact else float((kept - update).square().sum()),
        "update": float(update.square().sum()),
    }


def loses_update(error: float, update: float) -> bool:
    """From the sums of `rounding_of` over a model's tensors."""
    return error > _TOLERABLE_ROUNDING**2 * update
