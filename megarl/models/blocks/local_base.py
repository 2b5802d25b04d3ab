"""The base of the blocks' forward passes in the local engine, which use a transformers layer's weights.

Decoding multiplies few rows, so the number of operations matters as much as their size. transformers' own
forward pass runs about twice as many operations as these do.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor, nn

from megarl.batching.recurrence import ScanRule
from megarl.compat.cpu_norm import centred_rms_norm, rms_norm
from megarl.kernels.cpu import CpuKernels
from megarl.kernels.products import Product, lay_end_to_end
from megarl.models.architecture import Architecture
from megarl.models.blocks.base import Block, SoftmaxAttention, implementation


@dataclass(frozen=True)
class RecurrentInputs:
    """A recurrent block's inputs to the cache, which keeps the states and the convolution's last inputs."""

    convolution: Tensor  # [channels, 1, taps]
    channels: Tensor  # [tokens, channels]
    gates: Sequence[Tensor]  # [tokens, ...] each
    scan: ScanRule
    # Advances the states in place by one token each, from the convolved channels and the gates.
    step: Callable[[Tensor, Sequence[Tensor], Tensor], Tensor]
    bias: Tensor | None = None  # the convolution's

    def of(self, tokens: slice) -> "RecurrentInputs":
        return replace(self, channels=self.channels[tokens], gates=[gate[tokens] for gate in self.gates])


class Attend(Protocol):
    """The cache, as the blocks of one forward pass see it."""

    def __call__(
        self, layer: int, query: Tensor, key_value: Tensor, window: int | None, sinks: Tensor | None
    ) -> Tensor:
        """Attends `query` [tokens, heads, head_dim], caching `key_value` [tokens, 2 * kv heads, ...]."""

    def recur(self, layer: int, inputs: RecurrentInputs) -> Tensor:
        """The outputs [tokens, ...] of a recurrent block."""

    def note_routes(self, layer: int, chosen: Tensor) -> None:
        """Records the `chosen` experts [tokens, active]."""


@dataclass
class ForwardPass:
    """The state that all layers share during one forward pass."""

    positions: Tensor  # as `Rope.cos_sin` takes them
    attend: Attend
    per_layer_inputs: Tensor | None = None  # [tokens, layers, width]
    rotations: dict[tuple[int, ...], Callable[[Tensor], Tensor]] = field(default_factory=dict)
    key_values: dict[int, Tensor] = field(default_factory=dict)  # of the layers that lend theirs


class LocalBlock:
    """One block's forward pass, made anew for each version of the weights. Each `local.py` has a subclass."""

    # Paths in the layer, grouped by shared input. `{block.module}` in a path stands for that field.
    linears: ClassVar[dict[str, list[str]]] = {}
    norm, output_norm = "input_layernorm", "post_attention_layernorm"

    def __init__(
        self, block: Any, layer: Any, number: int, model: Architecture, kernels: CpuKernels | None
    ) -> None:
        self.products = {
            name: Product.of(group, kernels) for name, group in self.find_linears(block, layer).items()
        }
        self._kernels = kernels
        self.ends_layer = number if block is model.layers[number].blocks[-1] else None  # the layer's number
        self._block, self._layer, self._number, self._eps = block, layer, number, model.norm_eps
        self._normalise = centred_rms_norm if model.centred_norms else rms_norm
        self._normalise_rows = kernels.rms_norm if kernels and not model.centred_norms else self._normalise
        self._norm = layer.get_submodule(getattr(block, "norm", self.norm)).weight
        self._output_norm = None
        if model.layers[number].output_norms and not block.follows_mlp:
            self._output_norm = layer.get_submodule(self.output_norm).weight
        is_scaled = model.layers[number].scaled and self.ends_layer is not None
        self._scale = layer.layer_scalar.to(self._norm.dtype) if is_scaled else None

    @staticmethod
    def type_for(block: Block) -> type["LocalBlock"]:
        return implementation(block, "local", LocalBlock)

    @classmethod
    def find_linears(cls, block: Block, layer: Any) -> dict[str, list[nn.Linear]]:
        """The layer's modules for `linears`, without those that it lacks."""
        modules = dict(layer.named_modules())
        groups = {
            name: [modules.get(p.format(block=block)) for p in paths] for name, paths in cls.linears.items()
        }
        return {name: present for name, group in groups.items() if (present := list(filter(None, group)))}

    @classmethod
    def lay_out(cls, block: Any, layer: Any) -> None:
        """Rearranges the layer's parameters, once and before they have values."""
        for linears in cls.find_linears(block, layer).values():
            lay_end_to_end(linears)

    def add_to(self, hidden: Tensor, shared: ForwardPass) -> None:
        """Adds the block's output to the residual stream `hidden` [tokens, hidden], in place."""
        output = self._output(hidden, shared)
        if self._output_norm is not None:
            output = self._normalise_rows(output, self._output_norm, self._eps)
        hidden += output
        if self._scale is not None:
            hidden *= self._scale

    def _output(self, hidden: Tensor, shared: ForwardPass) -> Tensor:
        """A block with a single norm before it defines `_compute`, and any other overrides this."""
        return self._compute(self._normalise_rows(hidden, self._norm, self._eps), shared)

    def _compute(self, normed: Tensor, shared: ForwardPass) -> Tensor:
        raise NotImplementedError

    def _attend(self, fused: Tensor, shared: ForwardPass) -> Tensor:
        """`fused` is [tokens, heads + 2 * kv heads, head_dim], before rope."""
        query, key_value = self._rotated(fused, shared)
        return shared.attend(self._number, query, key_value, self._block.window, None)

    def _rotated(self, fused: Tensor, shared: ForwardPass) -> tuple[Tensor, Tensor]:
        """The scaled queries, and the keys with the values."""
        block = self._block
        if block.rope:
            key = id(block.rope), block.heads, fused.shape[1]
            if key not in shared.rotations:
                shared.rotations[key] = _rotation(block, shared.positions, self._kernels)
            fused = shared.rotations[key](fused)
        query, key_value = fused.split_with_sizes([block.heads, fused.shape[1] - block.heads], 1)
        return block.scaled(query), key_value


def _rotation(
    block: SoftmaxAttention, positions: Tensor, kernels: CpuKernels | None
) -> Callable[[Tensor], Tensor]:
    """A function that applies rope to [tokens, heads + 2 * kv heads, head_dim], perhaps in place."""
    assert block.rope
    (cos, sin), (heads, kv_heads, _) = block.rope.cos_sin(positions), block.shape(tp=1)
    if kernels:
        return lambda states: kernels.rotate_(states, cos, sin, heads + kv_heads)
    # The values get an angle of 0, so that one operation serves the fused queries, keys and values.
    is_rotated = torch.arange(heads + 2 * kv_heads, device=positions.device)[:, None] < heads + kv_heads
    cos, sin = torch.cat([cos, cos], -1).where(is_rotated, 1), torch.cat([-sin, sin], -1).where(is_rotated, 0)
    return lambda states: _rotate(states, cos, sin)


def _rotate(states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """`cos` and `sin` are [tokens, heads + 2 * kv heads, the rope's dimensions]."""
    size = cos.shape[2]
    if size < states.shape[2]:
        return torch.cat([_rotate(states[..., :size], cos, sin), states[..., size:]], 2)
    return (states * cos).addcmul_(states.roll(size // 2, 2), sin).to(states.dtype)
