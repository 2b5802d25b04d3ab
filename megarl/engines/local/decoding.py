"""Decodes a batch of requests: one prefill of all their distinct tokens, then a token at a time."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from megarl.batching.forest import Partition, build_forest, to_device
from megarl.engines.local.attention import KVCache
from megarl.engines.protocol import Completion, Request, Sampling

# Ended sequences ride along until this share of the batch is left, as dropping them copies the cache.
_COMPACT_AT = 0.75


@torch.no_grad()
def decode(
    model: Any, requests: Sequence[Request], stop_ids: frozenset[int]
) -> Iterator[dict[int, Completion]]:
    """After each token, yields the completions that it ended, by the request's number."""
    if not requests:
        return
    (sampling,) = {request.sampling for request in requests}
    device = model.device
    forest, paths = build_forest([request.prompt for request in requests], True, Partition(), device)
    cache = KVCache(forest, paths, model.dtype)
    hidden = _forward(model, forest.input_ids[None], forest.positions[None], cache.prefill)[0]
    hidden = hidden[to_device(np.array([path[-1] for path in paths]), device)]

    randomness = [np.random.default_rng(request.seed) for request in requests]
    unfinished: dict[int, tuple[list[int], list[float]]] = {n: ([], []) for n in range(len(requests))}
    rows = list(unfinished)  # the request in each row of the cache
    while True:
        draws = torch.tensor(
            [randomness[number].random() for number in rows], dtype=torch.float64, device=device
        )
        tokens, logprobs = sample(model.lm_head(hidden), sampling, draws)
        ended = {}
        for number, token, logprob in zip(rows, tokens.tolist(), logprobs.tolist(), strict=True):
            if number in unfinished:
                unfinished[number][0].append(token)
                unfinished[number][1].append(logprob)
                if token in stop_ids or len(unfinished[number][0]) == requests[number].max_new_tokens:
                    ended[number] = Completion(*unfinished.pop(number), finished=token in stop_ids)
        yield ended
        if not unfinished:
            return
        if len(unfinished) <= _COMPACT_AT * len(rows):
            kept = torch.tensor(
                [row for row, number in enumerate(rows) if number in unfinished], device=device
            )
            cache.keep(kept)
            rows, tokens = list(unfinished), tokens[kept]
        hidden = _forward(model, tokens[:, None], cache.advance(), cache.extend)[:, 0]


def sample(logits: Tensor, sampling: Sampling, draws: Tensor) -> tuple[Tensor, Tensor]:
    """Tokens and their logprobs from `logits` [rows, vocab], by inverting the CDF at `draws` in [0, 1)."""
    logprobs = (logits.float() / (sampling.temperature or 1.0)).log_softmax(-1)
    if sampling.temperature == 0:
        tokens = logprobs.argmax(-1, keepdim=True)
    else:
        cumulative = _truncate(logprobs.exp(), sampling).cumsum(-1, dtype=torch.float64)
        tokens = torch.searchsorted(cumulative, draws[:, None] * cumulative[:, -1:], right=True)
        tokens.clamp_(max=logits.shape[1] - 1)
    return tokens[:, 0], logprobs.gather(1, tokens)[:, 0]


def _truncate(probabilities: Tensor, sampling: Sampling) -> Tensor:
    if sampling.top_k is None and sampling.top_p == 1:
        return probabilities
    top, tokens = probabilities.topk(min(sampling.top_k or probabilities.shape[1], probabilities.shape[1]))
    top = top.masked_fill(top.cumsum(-1) - top > sampling.top_p, 0)
    return torch.zeros_like(probabilities).scatter_(1, tokens, top)


def _forward(model: Any, input_ids: Tensor, positions: Tensor, attend: Any) -> Tensor:
    output = model.model(input_ids=input_ids, position_ids=positions, use_cache=False, attend=attend)
    return output.last_hidden_state
