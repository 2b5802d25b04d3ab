"""The gated delta rule: flash-linear-attention's kernels for CUDA, and their twin in torch.

Each head has a state `S` [key_dim, value_dim]. With queries and keys scaled to length 1, a token does:

    S = exp(decay) S
    S = S + rate k (v - k S)^T
    output = q S / sqrt(key_dim)
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

CHUNK = 64
_NEGLIGIBLE = -40.0  # a logarithm. Smaller factors lead to subnormal numbers, which are slow on a CPU.


@dataclass(frozen=True)
class DeltaInputs:
    query: Tensor  # [tokens, key heads, key_dim]
    key: Tensor
    value: Tensor  # [tokens, value heads, value_dim]
    decay: Tensor  # [tokens, value heads] in fp32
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
    """In fp32. All sequences advance together, a chunk at a time, and each leaves when it ends."""
    value, size = inputs.value, min(CHUNK, lengths[0])
    tokens, is_real, running = _chunks(lengths, size)
    rows = torch.from_numpy(tokens).to(value.device, non_blocking=True)
    real = torch.from_numpy(is_real).to(value.device, non_blocking=True)[:, None]

    def by_step(values: Tensor) -> Sequence[Tensor]:
        """[running sequences, size, ...] each. Indexing step by step would make the backward quadratic."""
        return values.unflatten(0, (-1, size)).split(running)

    columns = [each.index_select(0, rows) for each in (inputs.query, inputs.key, value)]
    # Padding neither decays the state nor writes to it.
    columns += [each.index_select(0, rows) * real for each in (inputs.decay, inputs.rate)]
    if states is None:
        shape = (len(lengths), value.shape[1], inputs.key.shape[2], value.shape[2])
        states = value.new_zeros(shape, dtype=torch.float32)
    outputs, ended = [], []
    for chunk in zip(*map(by_step, columns), strict=True):
        if len(chunk[0]) < len(states):
            states, done = states.split([len(chunk[0]), len(states) - len(chunk[0])])
            ended.append(done)
        output, states = _advance(states, *(each.transpose(1, 2).float() for each in chunk))
        outputs.append(output.transpose(1, 2).to(value.dtype))
    places = np.empty(len(value), np.int64)
    places[tokens[is_real]] = np.flatnonzero(is_real)
    order = torch.from_numpy(places).to(value.device, non_blocking=True)
    return torch.cat(outputs).flatten(0, 1).index_select(0, order), torch.cat([states, *reversed(ended)])


def delta_rule_step_(inputs: DeltaInputs, states: Tensor) -> Tensor:
    """One token for each sequence. It updates `states` in place, and takes no gradient."""
    both = _unit(torch.stack([inputs.query, inputs.key], 2).float())
    both = both.repeat_interleave(states.shape[1] // both.shape[1], 1)
    (query, key), kept = both.unbind(2), inputs.decay.exp()[..., None]
    recalled, predicted = (both @ states * kept[..., None]).unbind(2)
    written = inputs.rate[..., None].float() * (inputs.value - predicted)
    states.mul_(kept[..., None]).addcmul_(key[..., None], written[:, :, None])
    output = recalled + (query * key).sum(-1, keepdim=True) * written
    return (output * query.shape[-1] ** -0.5).to(inputs.value.dtype)


def _chunks(lengths: Sequence[int], size: int) -> tuple[np.ndarray, np.ndarray, list[int]]:
    """For each place in the chunks, its token and whether that is no padding; and the chunks in each step."""
    sizes = np.array(lengths)
    steps, sequences = np.nonzero(np.arange(0, lengths[0], size)[:, None] < sizes)
    positions, ends = steps[:, None] * size + np.arange(size), sizes[sequences, None]
    tokens = (sizes.cumsum() - sizes)[sequences, None] + np.minimum(positions, ends - 1)
    return tokens.ravel(), (positions < ends).ravel(), np.bincount(steps).tolist()


def _advance(
    states: Tensor, query: Tensor, key: Tensor, value: Tensor, decay: Tensor, rate: Tensor
) -> tuple[Tensor, Tensor]:
    """One chunk, [sequences, heads, size, ...]. What its tokens write solves a triangular system."""
    size, copies = value.shape[2], value.shape[1] // key.shape[1]
    both = _unit(torch.cat([query, key], 2))
    overlaps = both @ both[:, :, size:].mT
    if copies > 1:
        both, overlaps = both.repeat_interleave(copies, 1), overlaps.repeat_interleave(copies, 1)
    total = decay.double().cumsum(-1)  # in fp32, differences of large sums would lose the small decays
    between = _factor(total[..., None] - total[..., None, :]).tril()
    since_start, until_end = _factor(total)[..., None], _factor(total[..., -1:] - total)[..., None]
    recalled, predicted = (both @ states).chunk(2, 2)
    reads, clashes = overlaps.chunk(2, 2)
    system, wanted = clashes * between * rate[..., None], (value - since_start * predicted) * rate[..., None]
    written = torch.linalg.solve_triangular(system, wanted, upper=False, unitriangular=True)
    output = (since_start * recalled + (reads * between) @ written) * key.shape[3] ** -0.5
    return output, states * since_start[:, :, -1:] + both[:, :, size:].mT @ (written * until_end)


def _factor(logarithm: Tensor) -> Tensor:
    return logarithm.float().clamp(_NEGLIGIBLE, 0).exp()


def _unit(vectors: Tensor) -> Tensor:
    return vectors * (vectors.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
