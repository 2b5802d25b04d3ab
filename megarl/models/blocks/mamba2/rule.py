"""Mamba-2's recurrence: flash-linear-attention's kernels for CUDA, and their torch reference.

It is linear attention with a decay. Each head has a state `S` [state_size, head_dim], and a token does:

    S = exp(decay) S + step k v^T
    output = q S + skip v

mamba-ssm's own kernels do not fit prefix trees, where each packed sequence starts from a state of its own.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from megarl.batching.chunks import decay_factors, scan_in_chunks


@dataclass(frozen=True)
class SpaceInputs:
    """The state-space model's inputs for each token."""

    query: Tensor  # [tokens, groups, state_size]
    key: Tensor
    value: Tensor  # [tokens, heads, head_dim]
    decay: Tensor  # [tokens, heads] logarithms, in fp32
    step: Tensor  # [tokens, heads]
    skip: Tensor | None = None

    def for_each_head(self) -> list[Tensor]:
        """The queries and keys, repeated for the heads of their group."""
        copies = self.value.shape[1] // self.key.shape[1]
        return [each.repeat_interleave(copies, 1) for each in (self.query, self.key)]

    def with_skip(self, output: Tensor) -> Tensor:
        total = output if self.skip is None else output + self.skip[..., None] * self.value
        return total.to(self.value.dtype)


SpaceRule = Callable[[SpaceInputs, Sequence[int], Tensor | None], tuple[Tensor, Tensor]]
"""Takes sequences laid end to end, their lengths from the longest down, and their first states or None.

Returns the outputs, shaped like the values, and the last states [sequences, heads, state_size, head_dim].
"""


def fused_state_space(
    inputs: SpaceInputs, lengths: Sequence[int], states: Tensor | None
) -> tuple[Tensor, Tensor]:
    from fla.ops.simple_gla import chunk_simple_gla

    (query, key), offsets = inputs.for_each_head(), torch.tensor([0, *accumulate(lengths)])
    output, last = chunk_simple_gla(
        q=query[None],
        k=key[None],
        v=(inputs.value * inputs.step[..., None]).to(key.dtype)[None],
        g=inputs.decay[None],
        scale=1.0,
        initial_state=states,
        output_final_state=True,
        cu_seqlens=offsets.to(key.device, non_blocking=True),
        cu_seqlens_cpu=offsets,  # else it would wait for the device to read them
    )
    return inputs.with_skip(output[0]), last


def chunked_state_space(
    inputs: SpaceInputs, lengths: Sequence[int], states: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The torch reference, in fp32."""
    columns, gates = (inputs.query, inputs.key, inputs.value), (inputs.decay, inputs.step)
    output, last = scan_in_chunks(_advance, columns, gates, lengths, states)
    return inputs.with_skip(output), last


def state_space_step_(inputs: SpaceInputs, states: Tensor) -> Tensor:
    """Advances each sequence by one token. Updates `states` in place, and supports no gradient."""
    query, key = (each.float() for each in inputs.for_each_head())
    written = inputs.value * inputs.step[..., None]
    states.mul_(inputs.decay.exp()[..., None, None]).addcmul_(key[..., None], written[:, :, None])
    return inputs.with_skip((query[:, :, None] @ states).squeeze(2))


def _advance(
    states: Tensor, query: Tensor, key: Tensor, value: Tensor, decay: Tensor, step: Tensor
) -> tuple[Tensor, Tensor]:
    """Processes one chunk [sequences, groups or heads, size, ...]."""
    states, value, decay, step = (
        each.unflatten(1, (key.shape[1], -1)) for each in (states, value, decay, step)
    )
    query, key, written = query[:, :, None], key[:, :, None], value * step[..., None]
    between, since_start, until_end = decay_factors(decay)
    output = since_start * (query @ states) + (query @ key.mT * between) @ written
    states = states * since_start[..., -1:, :] + key.mT @ (written * until_end)
    return output.flatten(1, 2), states.flatten(1, 2)
