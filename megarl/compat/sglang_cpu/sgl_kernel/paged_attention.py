"""The two kernels of SGLang's `intel_amx` attention back end, which has sinks and shared keys.

`table` [requests, positions] holds each token's row in the caches of keys and values.
"""

from typing import Any

import torch
from torch import Tensor


def extend(
    query: Tensor,
    new_keys: Tensor | None,  # these two are in the caches already
    new_values: Tensor | None,
    out: Tensor,
    keys: Tensor,
    values: Tensor,
    key_scale: float,
    value_scale: float,
    table: Tensor,
    requests: Tensor,
    lengths: Tensor,
    counts: Tensor,
    starts: Tensor,
    longest: int,
    *settings: Any,
) -> None:
    for request, length, count, start in zip(requests, lengths, counts, starts, strict=True):
        rows, tokens = table[request, :length].long(), slice(start, start + count)
        out[tokens] = _attend(query[tokens], keys[rows], values[rows], *settings[:6])


def decode(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    key_scale: float,
    value_scale: float,
    out: Tensor,
    new_keys: Tensor | None,
    new_values: Tensor | None,
    new_rows: Tensor,
    workspace: Tensor,
    table: Tensor,
    requests: Tensor,
    lengths: Tensor,
    *settings: Any,
) -> None:
    for cache, new in ((keys, new_keys), (values, new_values)):
        if new is not None:
            cache[new_rows.long()] = new.reshape(-1, *cache.shape[1:])
    for number, (request, length) in enumerate(zip(requests, lengths, strict=True)):
        rows = table[request, :length].long()
        out[number] = _attend(query[number, None], keys[rows], values[rows], *settings)[0]


def _attend(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    scale: float,
    cap: float,
    is_cross_attention: bool,
    window: int,
    encoder_lengths: None,
    sinks: Tensor | None,
) -> Tensor:
    """The queries are the last tokens. All are [tokens, heads, head_dim], and a `window` of 0 is none."""
    assert not (cap or is_cross_attention)
    grouped = query.float().unflatten(1, (keys.shape[1], -1))
    scores = scale * torch.einsum("qhgd,khd->qhgk", grouped, keys.float())
    distances = torch.arange(len(keys) - len(query), len(keys))[:, None, None, None] - torch.arange(len(keys))
    scores.masked_fill_((distances < 0) | (distances >= (window or len(keys))), -torch.inf)
    log_sum = scores.logsumexp(3, keepdim=True)
    if sinks is not None:
        log_sum = log_sum.logaddexp(sinks.float().view(keys.shape[1], -1, 1))
    return torch.einsum("qhgk,khd->qhgd", (scores - log_sum).exp(), values.float()).flatten(1, 2)
