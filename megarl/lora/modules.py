"""Puts an adapter into a Megatron model, beside each parameter that it changes.

A parallel linear layer's update passes through a narrow bottleneck, and only that crosses TP ranks. So the
gradient of a factor that is whole on every rank is complete there, or is summed like a norm's.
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
from megarl.models.placement import Shard

_MERGED_AT_ONCE = 1 << 24  # weights of experts, as all together take gigabytes in fp32


class LowRank:
    """One parameter's update on this rank."""

    def __init__(self, adapter: Adapter, shard: Shard, module: Any, name: str, grouped: bool) -> None:
        self.shards, self.base, self._scale = (
            adapter.factor_shards(shard),
            getattr(module, name),
            adapter.scale,
        )
        self._axis, self._entry = shard.axis, adapter.entries[shard.pieces[0].tensor]
        a, b = (torch.nn.Parameter(self.base.new_zeros(each.shape)) for each in self.shards)
        module.register_parameter(name + A, a)
        module.register_parameter(name + B, b)
        self.trained: tuple[Tensor, Tensor] = a, b
        self.in_use: tuple[Tensor, Tensor] | None = self.trained
        self._owned_rows = self._find_owners(adapter, shard)
        self._split, self._whole = (a, b) if shard.axis else (b, a)
        if isinstance(module, StackedExperts):
            self._join_experts(module, name, grouped)
        elif isinstance(module, tensor_parallel.ColumnParallelLinear | tensor_parallel.RowParallelLinear):
            self._join_linear(module)
        else:
            self._join_whole(module, name)

    def merged(self, factors: Sequence[Tensor], dtype: torch.dtype | None = None) -> Tensor:
        """The base with the update, added in fp32."""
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
        """As `rounding_of`. Of experts, the first stands for all."""
        base, a, b = (each if each.dim() == 2 else each[0] for each in (self.base, *self.trained))
        copies = self.base.numel() // base.numel()
        return {name: copies * value for name, value in rounding_of(base, self._update(a, b)).items()}

    def _update(self, a: Tensor, b: Tensor) -> Tensor:
        return self._scale * self._spread(b).float() @ a.float()

    def _find_owners(self, adapter: Adapter, shard: Shard) -> Tensor | None:
        """[rows, owners, 1] Which part of `A` each row takes, if the parameter fuses separate tensors."""
        if self._entry.expert is not None or len(self._entry.tensors) == 1:
            return None
        owners = adapter.owners(self._entry)
        mask = torch.zeros(shard.shape[0], len(owners), 1)
        for piece in shard.pieces:
            if piece.tensor in owners:
                mask[piece.offset : piece.offset + piece.stop - piece.start, owners.index(piece.tensor)] = 1
        return mask.to(self.base)

    def _spread(self, b: Tensor) -> Tensor:
        return b if self._owned_rows is None else (b[:, None] * self._owned_rows).flatten(1)

    def _join_linear(self, module: Any) -> None:
        is_sequence_parallel = module.config.sequence_parallel
        tensor_parallel.set_tensor_model_parallel_attributes(self._split, True, self._axis, 1)
        self._whole.sequence_parallel = is_sequence_parallel  # type: ignore[attr-defined]
        cross = {
            (0, False): tensor_parallel.copy_to_tensor_model_parallel_region,
            (0, True): tensor_parallel.gather_from_sequence_parallel_region,
            (1, False): tensor_parallel.reduce_from_tensor_model_parallel_region,
            (1, True): tensor_parallel.reduce_scatter_to_sequence_parallel_region,
        }[self._axis, is_sequence_parallel]

        def add_update(module: Any, inputs: tuple[Tensor], result: tuple[Tensor, Any]) -> tuple[Tensor, Any]:
            if not self.in_use:
                return result
            (a, b), (output, bias) = self.in_use, result
            narrow = cross(F.linear(inputs[0], a)).flatten(0, -2)
            updated = torch.addmm(output.flatten(0, -2), narrow, self._spread(b).T, alpha=self._scale)
            return updated.view(output.shape), bias

        module.register_forward_hook(add_update)

    def _join_experts(self, module: StackedExperts, name: str, grouped: bool) -> None:
        group = parallel_state.get_expert_tensor_parallel_group()
        self._whole.is_copy = group.rank() > 0  # type: ignore[attr-defined]
        for factor in self.trained:
            factor.allreduce = self.base.allreduce  # type: ignore[attr-defined]

        def add_update(rows: Tensor, output: Tensor, counts: Tensor) -> Tensor:
            if not self.in_use:
                return output
            factors = list(self.in_use)
            whole = tensor_parallel.copy_to_tensor_model_parallel_region(factors[self._axis], group=group)
            if whole.requires_grad:  # Megatron 0.16.1 drops the sum of a gradient that is not contiguous
                whole.register_hook(Tensor.contiguous)
            a, b = (factors[0], whole) if self._axis else (whole, factors[1])
            multiply = grouped_low_rank if grouped and len(rows) else low_rank_by_expert
            return output.add(multiply(rows, a, b, counts), alpha=self._scale)

        module.updates[name] = add_update

    def _join_whole(self, module: Any, name: str) -> None:
        """A small matrix that its module reads directly is merged for each call."""
        for factor in self.trained:
            factor.sequence_parallel = getattr(self.base, "sequence_parallel", False)  # type: ignore[attr-defined]

        def shadow(*unused: Any) -> None:
            if self.in_use:
                vars(module)[name] = self.merged(self.in_use)

        def uncover(*unused: Any) -> None:
            vars(module).pop(name, None)

        module.register_forward_pre_hook(shadow)
        module.register_forward_hook(uncover, always_call=True)


class AdapterModules:
    """All of this rank's. Making it freezes the base."""

    def __init__(self, adapter: Adapter, stages: Sequence[Any], shards: Sequence[Shard]) -> None:
        self._adapter = adapter
        self.by_base: dict[str, LowRank] = {}
        for shard in shards:
            chunk, _, path = shard.name.partition(".")
            owner, _, name = path.rpartition(".")
            stage = stages[int(chunk)]
            module = stage.get_submodule(owner)
            getattr(module, name).requires_grad_(False)
            if adapter.factor_shards(shard):
                self.by_base[shard.name] = LowRank(
                    adapter, shard, module, name, "grouped_adapters" in stage.fusions
                )
        self._starts: dict[str, tuple[Tensor, Tensor]] = {}

    @torch.no_grad()
    def load(self) -> None:
        for name, update in self.by_base.items():
            for shard, factor in zip(update.shards, update.trained, strict=True):
                factor.zero_()
                for tensor, start, stop, offset, expert in shard.pieces:
                    part = self._adapter.initial(tensor).narrow(shard.axis, start, stop - start)
                    (factor if expert is None else factor[expert]).narrow(
                        shard.axis, offset, stop - start
                    ).copy_(part)
            if self._adapter.start:
                self._starts[name] = update.trained[0].clone(), update.trained[1].clone()

    def merged(self, base: str, dtype: torch.dtype | None = None) -> Tensor:
        return self.by_base[base].merged(self.by_base[base].trained, dtype)

    def rounding(self) -> dict[str, float]:
        each = [update.rounding() for update in self.by_base.values()]
        return {name: sum(sums[name] for sums in each) for name in ("error", "update")}

    @contextmanager
    def as_at_the_start(self) -> Iterator[None]:
        """Inside, the model is the base, or has the adapter that it was loaded with."""
        try:
            for name, update in self.by_base.items():
                update.in_use = self._starts.get(name)
            yield
        finally:
            for update in self.by_base.values():
                update.in_use = update.trained
