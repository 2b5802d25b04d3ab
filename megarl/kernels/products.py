"""Fuses the local engine's linear layers that take the same input into one matrix product."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from megarl.compat.cpu_matmul import has_only_avx2, pack, project
from megarl.kernels.cpu import LANES, CpuKernels

PACKED_ROWS = 3
"""The fewest rows for which a packed weight is faster."""

KERNEL_ROWS = 64
"""The most rows for which our kernel is faster than torch's libraries."""

LowRankFactors = tuple[Tensor, Tensor, float]
"""An adapter's `A`, `B` and scale. A linear layer with an adapter holds them in its attribute `update`."""


class Product:
    """One or more linear layers with any LoRA update, run by the fastest kernel for the number of rows."""

    def __init__(self, weight: Tensor, bias: Tensor | None, kernels: CpuKernels | None) -> None:
        self.weight, self._bias = weight, bias
        fits = weight.is_contiguous() and weight.shape[1] % LANES == 0
        self._kernels = kernels if fits and has_only_avx2() else None
        self._packed: Callable[[Tensor], Tensor] | None = None
        self._update: LowRankFactors | None = None

    @classmethod
    def of(cls, linears: Sequence[nn.Linear], kernels: CpuKernels | None) -> "Product":
        biases: list[Tensor] = [linear.bias for linear in linears if linear.bias is not None]
        weight = _join([linear.weight for linear in linears])
        product = cls(weight, torch.cat(biases) if biases else None, kernels)
        product._update = _join_updates(linears)
        return product

    def gains_from_packing(self, rows: int) -> bool:
        return rows > KERNEL_ROWS if self._kernels else rows >= PACKED_ROWS

    def pack(self) -> None:
        self._packed = pack(self.weight, self._bias)

    def __call__(self, rows: Tensor) -> Tensor:
        count = rows.shape[0]
        if self._kernels and count <= KERNEL_ROWS:
            output = self._kernels.linear(rows, self.weight)
            if self._bias is not None:
                output += self._bias
        elif self._packed and count >= PACKED_ROWS:
            output = self._packed(rows)
        else:
            output = project(rows, self.weight, self._bias)
        if self._update:
            a, b, scale = self._update
            output.addmm_(rows @ a.T, b.T, alpha=scale)
        return output


def lay_end_to_end(linears: Sequence[nn.Linear]) -> None:
    """Reallocates the layers' weights, uninitialised, in one buffer so that `Product.of` needs no copy."""
    sizes = [linear.out_features for linear in linears]
    joint = linears[0].weight.new_empty(sum(sizes), linears[0].in_features)
    for linear, part in zip(linears, joint.split(sizes), strict=True):
        linear.weight.data = part


def _join(weights: Sequence[Tensor]) -> Tensor:
    """Concatenates weights, as a view if they are adjacent in memory, like those shared with the trainer."""
    first, rows = weights[0], 0
    for weight in weights:
        follows = weight.storage_offset() == first.storage_offset() + rows * first.shape[1]
        if not (follows and weight.untyped_storage() is first.untyped_storage()):
            return torch.cat(list(weights))
        rows += len(weight)
    return first.as_strided((rows, first.shape[1]), first.stride())


def _join_updates(linears: Sequence[nn.Linear]) -> LowRankFactors | None:
    updates = [vars(linear).get("update") for linear in linears]
    if not (present := list(filter(None, updates))):
        return None
    blocks = [
        update[1] if update else linear.weight.new_empty(linear.out_features, 0)
        for linear, update in zip(linears, updates, strict=True)
    ]
    return torch.cat([update[0] for update in present]), torch.block_diag(*blocks), present[0][2]
