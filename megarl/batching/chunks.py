"""Runs a recurrence chunk by chunk, over sequences of any lengths. The torch references are built on it."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

CHUNK = 64
_NEGLIGIBLE = -40.0  # the lowest log decay; smaller factors give subnormal numbers, which are slow on a CPU


def scan_in_chunks(
    advance: Callable[..., tuple[Tensor, Tensor]],
    columns: Sequence[Tensor],
    gates: Sequence[Tensor],
    lengths: Sequence[int],
    states: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Returns the outputs and the last states. All unfinished sequences advance together, in fp32.

    `columns` are the queries, keys and values [tokens, heads, size]. `gates` are [tokens, value heads], and
    a token whose gates are zero must leave the state as it is. `advance` takes the states and one chunk of
    each, [sequences, heads, tokens, ...], and returns the chunk's outputs and the new states.
    """
    (_, key, value), size = columns, min(CHUNK, lengths[0])
    tokens, is_real, running = _chunks(lengths, size)
    rows = torch.from_numpy(tokens).to(value.device, non_blocking=True)
    real = torch.from_numpy(is_real).to(value.device, non_blocking=True)[:, None]

    def by_step(values: Tensor) -> Sequence[Tensor]:
        """[running sequences, size, ...] each. Indexing step by step would make the backward quadratic."""
        return values.unflatten(0, (-1, size)).split(running)

    padded = [column.index_select(0, rows) for column in columns]
    padded += [gate.index_select(0, rows) * real for gate in gates]
    if states is None:
        shape = (len(lengths), value.shape[1], key.shape[2], value.shape[2])
        states = value.new_zeros(shape, dtype=torch.float32)
    outputs, ended = [], []
    for chunk in zip(*map(by_step, padded), strict=True):
        if len(chunk[0]) < len(states):
            states, done = states.split([len(chunk[0]), len(states) - len(chunk[0])])
            ended.append(done)
        output, states = advance(states, *(column.transpose(1, 2).float() for column in chunk))
        outputs.append(output.transpose(1, 2).to(value.dtype))
    slots = np.empty(len(value), np.int64)
    slots[tokens[is_real]] = np.flatnonzero(is_real)
    order = torch.from_numpy(slots).to(value.device, non_blocking=True)
    return torch.cat(outputs).flatten(0, 1).index_select(0, order), torch.cat([states, *reversed(ended)])


def decay_factors(decay: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """From a chunk's log decays [..., size], the share of the state that is left over three spans.

    They are from each token to each later one [..., size, size], from the chunk's start to each token, and
    from each token to the chunk's end. The last two are [..., size, 1].
    """
    total = decay.double().cumsum(-1)  # in fp32, differences of large sums would lose the small decays
    between = _factor(total[..., None] - total[..., None, :]).tril()
    return between, _factor(total)[..., None], _factor(total[..., -1:] - total)[..., None]


def _factor(logarithm: Tensor) -> Tensor:
    return logarithm.float().clamp(_NEGLIGIBLE, 0).exp()


def _chunks(lengths: Sequence[int], size: int) -> tuple[np.ndarray, np.ndarray, list[int]]:
    """Returns each chunk slot's token, whether the slot is real or padding, and the chunks in each step."""
    sizes = np.array(lengths)
    steps, sequences = np.nonzero(np.arange(0, lengths[0], size)[:, None] < sizes)
    positions, ends = steps[:, None] * size + np.arange(size), sizes[sequences, None]
    tokens = (sizes.cumsum() - sizes)[sequences, None] + np.minimum(positions, ends - 1)
    return tokens.ravel(), (positions < ends).ravel(), np.bincount(steps).tolist()
