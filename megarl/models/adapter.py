"""Which of a checkpoint's tensors have a LoRA adapter, and how its factors are sharded.

A tensor `W` becomes `W + scale * B A`. The factor on the side that TP shards is sharded with `W`, and the
other is replicated, so an adapter's placement follows from its base's. As in PEFT, an expert's gate and up
projections share one `A`.
"""

import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from megarl.models.architecture import Architecture
from megarl.models.entries import Shape, Split, TableEntry
from megarl.models.placement import Piece, Placement, Shard, ShardOwners, whole_shards
from megarl.models.table import SCORE, parameter_table

A, B = "_lora_A", "_lora_B"  # a factor's name is that of its base tensor or parameter, plus this suffix
MERGED = "_merged"  # the suffix for a base with its update added
PEFT_CONFIG, PEFT_PREFIX = "adapter_config.json", "base_model.model."  # PEFT's config file and key prefix
_TOLERABLE_ROUNDING = 0.02  # as a share of the update's norm


def linear_entries(model: Architecture) -> list[TableEntry]:
    """The entries that can have an adapter."""
    return [entry for entry in parameter_table(model) if entry.is_linear and entry.takes_adapter]


class AttachedAdapter(Protocol):
    """An adapter's parameters in this rank's Megatron model."""

    def load(self) -> None:
        """Gives the factors their initial values."""

    def merged(self, base: str, dtype: torch.dtype | None = None) -> Tensor:
        """The shard named `base`, with its update added."""

    def rounding(self) -> dict[str, float]:
        """The sums of `rounding_of` over this rank's adapted shards."""

    def use_initial_factors(self) -> AbstractContextManager[None]:
        """A context in which the model computes as it did before training."""


@dataclass(frozen=True, eq=False)
class Adapter(ABC):
    """The shapes and placements of a LoRA adapter, which sync and checkpoints need. `lora/` has the rest."""

    model: Architecture
    targets: frozenset[str]  # the names of the adapted checkpoint tensors
    rank: int
    alpha: float
    gate_up_rank: int  # the rank for the experts' fused gate and up projection, which uses the same scale
    seed: int = 0
    start: Mapping[str, Tensor] = field(default_factory=dict)  # the initial factors, if loaded from a file
    chat_template: str | None = None  # the template that `start` was trained with, if not the base's
    folder: Path | None = None  # from which `start` was loaded

    @abstractmethod
    def attach(self, chunks: torch.nn.ModuleList, shards: Sequence[Shard]) -> AttachedAdapter:
        """Adds the factors to `chunks`, which are this rank's pipeline stages, and freezes the base."""

    @abstractmethod
    def write(
        self, factors: Mapping[str, Tensor], base: str, folder: Path, trunk: str, template: str | None
    ) -> None:
        """Saves the unsharded `factors` as an adapter for the model at the address `base`.

        `trunk` is the module that holds the layers, as in `Pretrained.trunk`.
        `template` is the chat template that the adapter was trained with, if that is not the base's.
        """

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    @cached_property
    def entries(self) -> dict[str, TableEntry]:
        """The table entries that contain a target, by the name of each of their tensors."""
        linears = linear_entries(self.model)
        adapted = (entry for entry in linears if not self.targets.isdisjoint(entry.tensors))
        return {tensor: entry for entry in adapted for tensor in entry.tensors}

    def rank_of(self, entry: TableEntry) -> int:
        return self.gate_up_rank if entry.is_gate_up else self.rank

    def owners(self, entry: TableEntry) -> list[str]:
        """The entry's tensors that have their own `A`."""
        targets = [tensor for tensor in entry.tensors if tensor in self.targets]
        return targets if entry.expert is None else targets[:1]

    @cached_property
    def table(self) -> tuple[TableEntry, ...]:
        """An entry for each factor, like the base's entries. A reward model's head is trained whole."""
        table = []
        for tensor, entry in self.entries.items():
            (rows, columns), rank = entry.tensors[tensor], self.rank_of(entry)
            if tensor in self.owners(entry):
                split = Split.COLUMNS if entry.axis else Split.NONE
                table.append(replace(entry, tensors={tensor + A: (rank, columns)}, split=split))
            if tensor in self.targets:
                split = Split.ROWS if entry.split in (Split.ROWS, Split.QKV) else Split.NONE
                table.append(replace(entry, tensors={tensor + B: (rows, rank)}, split=split))
        head = (entry for entry in parameter_table(self.model) if SCORE in entry.tensors)
        return (*table, *head)

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        return {name: shape for entry in self.table for name, shape in entry.tensors.items()}

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    @property
    def digest(self) -> str | None:
        """A hash of the scale and the loaded factors, or None for a new adapter."""
        digest = hashlib.sha256(repr(self.scale).encode())
        for name in sorted(self.start):
            digest.update(name.encode() + self.start[name].numpy().tobytes())
        return digest.hexdigest()[:16] if self.start else None

    def factor_shards(self, shard: Shard) -> list[Shard]:
        """The shards of a parameter's `A` and `B`, or none if it is not adapted.

        `A` concatenates the factors of the fused tensors. In `B`, the rows of untargeted tensors are padding.
        """
        if not (shard.pieces and shard.pieces[0].tensor in self.entries):
            return []
        entries = {piece.expert: self.entries[piece.tensor] for piece in shard.pieces}
        entry, (*stack, rows, columns) = self.entries[shard.pieces[0].tensor], shard.shape
        rank, factor = self.rank_of(entry), A if shard.axis else B
        split = tuple(p._replace(tensor=p.tensor + factor) for p in shard.pieces if p.tensor in self.targets)
        owners = [(expert, *owner) for expert in entries for owner in enumerate(self.owners(entries[expert]))]
        if shard.axis:
            of_a, of_b = split, tuple(Piece(name + B, 0, rows, 0, expert) for expert, _, name in owners)
        else:
            of_a = tuple(Piece(name + A, 0, rank, n * rank, expert) for expert, n, name in owners)
            of_b = split
        return [
            Shard(shard.name + A, (*stack, len(self.owners(entry)) * rank, columns), shard.axis, of_a),
            Shard(shard.name + B, (*stack, rows, rank), 0, of_b),
        ]

    def with_factors(self, base: Placement) -> Placement:
        """Extends `base` by the factors and the merged form of each adapted shard."""

        def extended(shard: Shard) -> list[Shard]:
            factors = self.factor_shards(shard)
            merged = replace(shard.of_variant(MERGED), name=shard.name + MERGED)
            return [shard, *factors, merged] if factors else [shard]

        return base.rebuilt(extended)

    def whole(self, ranks: Sequence[int], tensors: Collection[str] | None = None) -> Placement:
        """A placement with the unsharded factors of `tensors` (default: all) on each of `ranks`."""
        shards = [shard for entry in self.table for shard in whole_shards(entry)]
        if tensors is not None:
            shards = [shard for shard in shards if shard.name.removesuffix(A).removesuffix(B) in tensors]
        return Placement((ShardOwners(tuple(shards), tuple(ranks)),))

    def merging(self, target: Placement, unmerged: Collection[str] = (), only: bool = False) -> Placement:
        """Makes `target` ask for merged weights, except for `unmerged`. `only` drops all other shards."""
        merged = self.entries.keys() - set(unmerged)

        def asked_for(shard: Shard) -> list[Shard]:
            if any(not merged.isdisjoint(span.tensors) for span in shard.spans):
                return [shard.of_variant(MERGED)]
            return [] if only else [shard]

        return target.rebuilt(asked_for)

    def initial(self, factor: str) -> Tensor:
        """A factor's initial value, unsharded so that no layout changes it. As in PEFT, a new `B` is zero."""
        if self.start:
            return self.start[factor]
        values = torch.zeros(self.shapes[factor])
        if factor.endswith(A):
            digest = hashlib.sha256(f"{self.seed} {factor}".encode()).digest()
            generator = torch.Generator().manual_seed(int.from_bytes(digest[:7]))
            bound = 1 / math.sqrt(values.shape[1])
            values.uniform_(-bound, bound, generator=generator)
        return values


def rounding_of(base: Tensor, update: Tensor) -> dict[str, float]:
    """The squared norms of an fp32 `update`, and of the error that merging it into `base`'s dtype makes."""
    rounded = (base.float() + update).to(base.dtype).float() - base.float()
    error = 0 if base.dtype == torch.float32 else float((rounded - update).square().sum())
    return {"error": error, "update": float(update.square().sum())}


def loses_update(error: float, update: float) -> bool:
    """Whether merging rounds away too much of the update, given the model-wide sums of `rounding_of`."""
    return error > _TOLERABLE_ROUNDING**2 * update
