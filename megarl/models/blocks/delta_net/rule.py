"""The gated delta rule: flash-linear-attention's kernels for CUDA, and their torch reference.

Each head has a state `S` [key_dim, value_dim]. With queries and keys scaled to length 1, a token does:

    S = exp(decay) S
    S = S + rate k (v - k S)^T
    output = q S / sqrt(key_dim)
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from megarl.batching.chunks import decay_factors, scan_in_chunks


@dataclass(frozen=True)
class DeltaInputs:
    """The delta rule's inputs for each token."""

    query: Tensor  # [tokens, key heads, key_dim]
    key: Tensor
    value: Tensor  # [tokens, value heads, value_dim]
    decay: Tensor  # [tokens, value heads] logarithms, in fp32
    rate: Tensor  # [tokens, value heads]


DeltaRule = Callable[[DeltaInputs, Sequence[int], Tensor | None], tuple[Tensor, Tensor]]
"""Takes sequences laid end to end, their lengths from the longest down, and their first states or None.

Returns the outputs, shaped like the values, and the last states [sequences, heads, key_dim, value_dim].
"""


def fused_delta_rule(
    inputs: DeltaInputs, lengths: Sequence[int], states: Tensor | None
) -> tuple[Tensor, Tensor]:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    offsets = torch.tensor([0, *accumulate(lengths)])
    output, last = chunk_gated_delta_rule(
        q=inputs.query[None],
        k=inputs.key[None],
        v=inputs.value[None],
        g=inputs.decay[None],
        beta=inputs.rate[None],
        initial_state=states,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
        cu_seqlens=offsets.to(inputs.value.device, non_blocking=True),
        cu_seqlens_cpu=offsets,  # else it would wait for the device to read them
    )
    return output[0], last


def chunked_delta_rule(
    inputs: DeltaInputs, lengths: Sequence[int], states: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The torch reference, in fp32."""
    columns, gates = (inputs.query, inputs.key, inputs.value), (inputs.decay, inputs.rate)
    return scan_in_chunks(_advance, columns, gates, lengths, states)


def delta_rule_step_(inputs: DeltaInputs, states: Tensor) -> Tensor:
    """Advances each sequence by one token. Updates `states` in place, and supports no gradient."""
    qk = _l2_normalise(torch.stack([inputs.query, inputs.key], 2).float())
    qk = qk.repeat_interleave(states.shape[1] // qk.shape[1], 1)
    (query, key), decay = qk.unbind(2), inputs.decay.exp()[..., None]
    recalled, predicted = (qk @ states * decay[..., None]).unbind(2)
    written = inputs.rate[..., None].float() * (inputs.value - predicted)
    states.mul_(decay[..., None]).addcmul_(key[..., None], written[:, :, None])
    output = recalled + (query * key).sum(-1, keepdim=True) * written
    return (output * query.shape[-1] ** -0.5).to(inputs.value.dtype)


def _advance(
    states: Tensor, query: Tensor, key: Tensor, value: Tensor, decay: Tensor, rate: Tensor
) -> tuple[Tensor, Tensor]:
    """Processes one chunk [sequences, heads, size, ...], solving a triangular system for its writes."""
    size, copies = value.shape[2], value.shape[1] // key.shape[1]
    qk = _l2_normalise(torch.cat([query, key], 2))
    overlaps = qk @ qk[:, :, size:].mT
    if copies > 1:
        qk, overlaps = qk.repeat_interleave(copies, 1), overlaps.repeat_interleave(copies, 1)
    between, since_start, until_end = decay_factors(decay)
    recalled, predicted = (qk @ states).chunk(2, 2)
    query_key, key_key = overlaps.chunk(2, 2)
    system, wanted = key_key * between * rate[..., None], (value - since_start * predicted) * rate[..., None]
    written = torch.linalg.solve_triangular(system, wanted, upper=False, unitriangular=True)
    output = (since_start * recalled + (query_key * between) @ written) * key.shape[3] ** -0.5
    return output, states * since_start[:, :, -1:] + qk[:, :, size:].mT @ (written * until_end)


def _l2_normalise(vectors: Tensor) -> Tensor:
    return vectors * (vectors.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
