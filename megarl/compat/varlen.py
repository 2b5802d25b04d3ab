"""Calls torch's kernels for packed sequences.

`varlen_attn` needs `enable_gqa` for GQA in torch 2.13, and has no such option in 2.11. For wide heads, torch
has only a private operator, the one behind SDPA on nested tensors.
"""

import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.varlen import AuxRequest, varlen_attn

WIDEST_FLASH_HEAD = 256
_CAUSAL_FROM_THE_END = 2  # the memory-efficient kernel's `custom_mask_type`

_OPTIONS: dict[str, Any] = {"return_aux": AuxRequest(lse=True)}
if "enable_gqa" in inspect.signature(varlen_attn).parameters:
    _OPTIONS["enable_gqa"] = True


def causal_varlen_attention(
    q: Tensor, k: Tensor, v: Tensor, offsets: tuple[Tensor, Tensor], longest: int, window: int | None
) -> tuple[Tensor, Tensor]:
    """Causal attention on packed sequences. With fewer queries than keys, the queries are the last tokens.

    Also returns the log-sum-exp that the kernel saved, as [heads, tokens]. It is empty for wide heads.
    """
    q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
    if q.shape[2] > WIDEST_FLASH_HEAD:
        assert window is None, "the backward pass of this kernel ignores a window"
        return _attend_with_wide_heads(q, k, v, offsets), q.new_empty(0, 0)
    extent = (window - 1 if window else -1, 0)  # visible tokens before and after the query
    output, log_sum = varlen_attn(q, k, v, *offsets, longest, longest, window_size=extent, **_OPTIONS)
    return output, log_sum


def _attend_with_wide_heads(q: Tensor, k: Tensor, v: Tensor, offsets: tuple[Tensor, Tensor]) -> Tensor:
    k, v = (states.repeat_interleave(q.shape[1] // states.shape[1], 1) for states in (k, v))
    query_starts, key_starts = (each.tolist() for each in offsets)
    outputs = []
    for first, last, longest in _even_runs(key_starts):
        queries, keys = (slice(starts[first], starts[last]) for starts in (query_starts, key_starts))
        within = [each[first : last + 1] - each[first] for each in offsets]
        arguments = (q[None, queries], k[None, keys], v[None, keys], None, *within, longest, longest, 0.0)
        outputs.append(
            torch.ops.aten._efficient_attention_forward(*arguments, _CAUSAL_FROM_THE_END, True)[0][0]
        )
    return torch.cat(outputs)


def _even_runs(starts: Sequence[int]) -> Iterator[tuple[int, int, int]]:
    """Splits sequences into runs (first, end, longest), each at most twice the pack when padded.

    The kernel's backward pass takes a workspace for every sequence at the longest one's length.
    """
    first = longest = 0
    for number in range(len(starts) - 1):
        length = starts[number + 1] - starts[number]
        if (number + 1 - first) * max(longest, length) > 2 * starts[-1]:
            yield first, number, longest
            first, longest = number, 0
        longest = max(longest, length)
    yield first, len(starts) - 1, longest
