"""Tensors that later layers read beside the residual stream, such as an earlier layer's keys and values.

Recomputation cuts the autograd graph at every layer, and lets only the residual stream through. So a side
input crosses detached. Its readers add up its gradient here, and its maker collects the sum. Both steps ride
on a *carrier*, a tensor on the way of the residual stream, which orders them in the backward pass.
"""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor


class SideInputs:
    """The side inputs of one micro-batch in one pipeline stage. Each has a key, and one or more tensors."""

    def __init__(self) -> None:
        self._values: dict[Hashable, list[Tensor]] = {}
        self._gradients: dict[tuple[Hashable, int], Tensor] = {}

    def lend(self, carrier: Tensor, inputs: Mapping[Any, Sequence[Tensor]]) -> Tensor:
        """Offers `inputs` to all that comes after the returned carrier."""
        self._values |= {key: [tensor.detach() for tensor in tensors] for key, tensors in inputs.items()}
        numbered = {(key, n): tensor for key, tensors in inputs.items() for n, tensor in enumerate(tensors)}
        return _Lend.apply(self._gradients, list(numbered), carrier, *numbered.values())

    def borrow(self, carrier: Tensor, key: Hashable) -> tuple[Tensor, ...]:
        """Returns the carrier, and then the tensors that were lent under `key`."""
        return _Borrow.apply(self._gradients, key, carrier, *self._values[key])


class _Lend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradients: Any, names: list[Hashable], carrier: Tensor, *lent: Tensor) -> Tensor:
        ctx.gradients, ctx.names = gradients, names
        return carrier.view_as(carrier)

    @staticmethod
    def backward(ctx: Any, d_carrier: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, d_carrier, *(ctx.gradients.pop(name, None) for name in ctx.names)


class _Borrow(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradients: Any, key: Hashable, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.gradients, ctx.key = gradients, key
        return tuple(tensor.view_as(tensor) for tensor in tensors)

    @staticmethod
    def backward(ctx: Any, d_carrier: Tensor, *d_borrowed: Tensor) -> tuple[Tensor | None, ...]:
        for number, gradient in enumerate(d_borrowed):
            earlier = ctx.gradients.get((ctx.key, number))
            # Up to twenty layers read the same keys, so their sum is kept in fp32.
            ctx.gradients[ctx.key, number] = gradient if earlier is None else earlier.float() + gradient
        return None, None, d_carrier, *[None] * len(d_borrowed)
