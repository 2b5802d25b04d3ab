"""Attaches a LoRA adapter's factors to a Megatron model.

In a parallel linear layer, only the low-rank bottleneck activations cross TP ranks. So the gradient of a
replicated factor is either complete on every rank, or is summed over TP like a norm's.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from torch import Tensor

from megarl.models.adapter import A, Adapter, B, rounding_of
from megarl.models.blocks.experts.stacked import StackedExperts, grouped_low_rank, low_rank_by_expert
from megarl.models.blocks.megatron_base import summing_gradient
from megarl.models.placement import Shard
from megarl.models.table import SCORE

_MERGED_AT_ONCE = 1 << 24  # expert weights per chunk, as all of them together take gigabytes in fp32


class LoraUpdate:
    """The LoRA factors of one parameter on this rank, and the hooks that add their update."""

    def __init__(self, adapter: Adapter, shard: Shard, module: Any, name: str, grouped: bool) -> None:
        self.shards, self._scale = adapter.factor_shards(shard), adapter.scale
        self.base = getattr(module, name)
        self._axis, self._entry = shard.axis, adapter.entries[shard.pieces[0].tensor]
        a, b = (torch.nn.Parameter(self.base.new_zeros(factor.shape)) for factor in self.shards)
        module.register_parameter(name + A, a)
        module.register_parameter(name + B, b)
        self.trained: tuple[Tensor, Tensor] = a, b
        self.in_use: tuple[Tensor, Tensor] | None = self.trained
        self._owned_rows = self._owner_mask(adapter, shard)
        self._sharded, self._replicated = (a, b) if shard.axis else (b, a)
        if isinstance(module, StackedExperts):
            self._attach_to_experts(module, name, grouped)
        elif isinstance(module, tensor_parallel.ColumnParallelLinear | tensor_parallel.RowParallelLinear):
            self._attach_to_linear(module)
        else:
            self._attach_by_merging(module, name)

    def merged(self, factors: Sequence[Tensor], dtype: torch.dtype | None = None) -> Tensor:
        """The base weight plus the update of `factors`, added in fp32."""
        if self.base.dim() == 2:
            return (self.base.float() + self._update(*factors)).to(dtype or self.base.dtype)
        merged = torch.empty_like(self.base, dtype=dtype)
        (a, b), at_once = factors, max(1, _MERGED_AT_ONCE // self.base[0].numel())
        for first in range(0, len(merged), at_once):
            experts = slice(first, first + at_once)
            merged[experts] = self.base[experts].float() + self._update(a[experts], b[experts])
        return merged

    @torch.no_grad()
    def rounding(self) -> dict[str, float]:
        """`rounding_of` for this parameter. For stacked experts, it is estimated from the first expert."""
        base, a, b = (weight if weight.dim() == 2 else weight[0] for weight in (self.base, *self.trained))
        copies = self.base.numel() // base.numel()
        return {name: copies * value for name, value in rounding_of(base, self._update(a, b)).items()}

    def _update(self, a: Tensor, b: Tensor) -> Tensor:
        return self._scale * self._expand_b(b).float() @ a.float()

    def _owner_mask(self, adapter: Adapter, shard: Shard) -> Tensor | None:
        """A mask [rows, owners, 1] of the part of `A` that each row uses, if the parameter fuses tensors."""
        if self._entry.expert is not None or len(self._entry.tensors) == 1:
            return None
        owners = adapter.owners(self._entry)
        mask = torch.zeros(shard.shape[0], len(owners), 1)
        for piece in shard.pieces:
            if piece.tensor in owners:
                mask[piece.offset : piece.offset + piece.stop - piece.start, owners.index(piece.tensor)] = 1
        return mask.to(self.base)

    def _expand_b(self, b: Tensor) -> Tensor:
        return b if self._owned_rows is None else (b[:, None] * self._owned_rows).flatten(1)

    def _attach_to_linear(self, module: Any) -> None:
        is_sequence_parallel = module.config.sequence_parallel
        tensor_parallel.set_tensor_model_parallel_attributes(self._sharded, True, self._axis, 1)
        self._replicated.sequence_parallel = is_sequence_parallel  # type: ignore[attr-defined]
        collective = {
            (0, False): tensor_parallel.copy_to_tensor_model_parallel_region,
            (0, True): tensor_parallel.gather_from_sequence_parallel_region,
            (1, False): tensor_parallel.reduce_from_tensor_model_parallel_region,
            (1, True): tensor_parallel.reduce_scatter_to_sequence_parallel_region,
        }[self._axis, is_sequence_parallel]

        def add_update(module: Any, inputs: tuple[Tensor], result: tuple[Tensor, Any]) -> tuple[Tensor, Any]:
            if not self.in_use:
                return result
            (a, b), (output, bias) = self.in_use, result
            bottleneck = collective(F.linear(inputs[0], a)).flatten(0, -2)
            updated = torch.addmm(output.flatten(0, -2), bottleneck, self._expand_b(b).T, alpha=self._scale)
            return updated.view(output.shape), bias

        module.register_forward_hook(add_update)

    def _attach_to_experts(self, module: StackedExperts, name: str, grouped: bool) -> None:
        group = parallel_state.get_expert_tensor_parallel_group()
        self._replicated.is_copy = group.rank() > 0  # type: ignore[attr-defined]
        for factor in self.trained:
            factor.allreduce = self.base.allreduce  # type: ignore[attr-defined]

        def add_update(rows: Tensor, output: Tensor, counts: Tensor) -> Tensor:
            if not self.in_use:
                return output
            a, b = self.in_use
            a, b = (a, summing_gradient(b, group)) if self._axis else (summing_gradient(a, group), b)
            multiply = grouped_low_rank if grouped and len(rows) else low_rank_by_expert
            return output.add(multiply(rows, a, b, counts), alpha=self._scale)

        module.updates[name] = add_update

    def _attach_by_merging(self, module: Any, name: str) -> None:
        """Merges the update on every call, for a small matrix that its module reads directly."""
        for factor in self.trained:
            factor.sequence_parallel = getattr(self.base, "sequence_parallel", False)  # type: ignore[attr-defined]

        def use_merged(*unused: Any) -> None:
            if self.in_use:
                vars(module)[name] = self.merged(self.in_use)

        def restore_base(*unused: Any) -> None:
            vars(module).pop(name, None)

        module.register_forward_pre_hook(use_merged)
        module.register_forward_hook(restore_base, always_call=True)


class AdapterModules:
    """All LoRA updates on this rank. Constructing it freezes the base model."""

    def __init__(self, adapter: Adapter, chunks: Any, shards: Sequence[Shard]) -> None:
        self._adapter = adapter
        self.by_base: dict[str, LoraUpdate] = {}
        for shard in shards:
            owner, _, name = shard.name.rpartition(".")
            module = chunks.get_submodule(owner)
            getattr(module, name).requires_grad_(any(piece.tensor == SCORE for piece in shard.pieces))
            if adapter.factor_shards(shard):
                grouped = "grouped_adapters" in chunks[0].fusions
                self.by_base[shard.name] = LoraUpdate(adapter, shard, module, name, grouped)
        self._initial_factors: dict[str, tuple[Tensor, Tensor]] = {}

    @torch.no_grad()
    def load(self) -> None:
        for name, update in self.by_base.items():
            for shard, factor in zip(update.shards, update.trained, strict=True):
                factor.zero_()
                for piece in shard.pieces:
                    whole, length = self._adapter.initial(piece.tensor), piece.stop - piece.start
                    shard.view_of(piece, factor).copy_(whole.narrow(shard.axis, piece.start, length))
            if self._adapter.start:
                self._initial_factors[name] = update.trained[0].clone(), update.trained[1].clone()

    def merged(self, base: str, dtype: torch.dtype | None = None) -> Tensor:
        return self.by_base[base].merged(self.by_base[base].trained, dtype)

    def rounding(self) -> dict[str, float]:
        by_update = [update.rounding() for update in self.by_base.values()]
        return {name: sum(sums[name] for sums in by_update) for name in ("error", "update")}

    @contextmanager
    def use_initial_factors(self) -> Iterator[None]:
        """A context in which the model is the plain base, or has the adapter that it was loaded with."""
        try:
            for name, update in self.by_base.items():
                update.in_use = self._initial_factors.get(name)
            yield
        finally:
            for update in self.by_base.values():
                update.in_use = update.trained
