"""Samples tokens from logits, with uniform random numbers that the caller supplies."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from megarl.engines.protocol import Sampling

# A cumulative sum does not vectorise, so we first sample a block of this many tokens, then a token in it.
_BLOCK = 128


@dataclass(frozen=True)
class SampledBatch:
    """One sampled token for each row of logits."""

    logits: Tensor  # [rows, vocab]
    tokens: Tensor  # [rows]
    logprobs: Tensor  # [rows]
    # The sampling support, padded with -1, or else the likeliest ids, if `Sampling` asks for either.
    listed: Tensor | None = None  # [rows, k]
    listed_logprobs: Tensor | None = None


def sample(logits: Tensor, sampling: Sampling, draws: Tensor) -> tuple[Tensor, Tensor]:
    """Tokens and their logprobs from `logits` [rows, vocab], by inverting the CDF at `draws` in [0, 1)."""
    scaled = logits if sampling.temperature in (0, 1) else logits / sampling.temperature
    probabilities = scaled.softmax(-1)
    if sampling.temperature == 0:
        tokens = logits.argmax(-1, keepdim=True)
    else:
        truncated = _truncate(probabilities, sampling)
        if padding := -truncated.shape[1] % _BLOCK:
            truncated = F.pad(truncated, (0, padding))
        blocks = truncated.unflatten(1, (-1, _BLOCK))
        block, draws = _invert_cdf(blocks.sum(-1), draws[:, None])
        within, _ = _invert_cdf(blocks.take_along_dim(block[:, :, None], 1)[:, 0], draws)
        tokens = (block * _BLOCK + within).clamp(max=logits.shape[1] - 1)
    return tokens[:, 0], probabilities.gather(1, tokens)[:, 0].log()


def draw(logits: Tensor, sampling: Sampling, draws: Tensor) -> SampledBatch:
    """Like `sample`. With `returns_support`, the logprobs are normalised over the sampling support."""
    if not sampling.returns_support:
        tokens, logprobs = sample(logits, sampling, draws)
        if not sampling.top_logprobs:
            return SampledBatch(logits, tokens, logprobs)
        best, ids = logits.topk(min(sampling.top_logprobs, logits.shape[1]))
        beside_sampled = (best - logits.gather(1, tokens[:, None])) / sampling.temperature
        return SampledBatch(logits, tokens, logprobs, ids.int(), logprobs[:, None] + beside_sampled)
    top, ids = _top_k_top_p((logits / sampling.temperature).softmax(-1), sampling)
    column, _ = _invert_cdf(top, draws[:, None])
    logprobs = (top / top.sum(-1, keepdim=True)).log()
    support = ids.int().where(top > 0, -1), logprobs if sampling.returns_support_logprobs else None
    return SampledBatch(logits, ids.gather(1, column)[:, 0], logprobs.gather(1, column)[:, 0], *support)


def _invert_cdf(masses: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
    """The column that each draw selects, and the draw's uniform position within it. Both are [rows, 1]."""
    cumulative = masses.cumsum(-1, dtype=torch.float64)
    target = draws.clamp(0, 1 - 1e-15) * cumulative[:, -1:]
    column = torch.searchsorted(cumulative, target, right=True).clamp(max=masses.shape[1] - 1)
    return column, 1 - (cumulative.gather(1, column) - target) / masses.gather(1, column)


def _truncate(probabilities: Tensor, sampling: Sampling) -> Tensor:
    if sampling.top_k is None and sampling.top_p == 1:
        return probabilities
    top, tokens = _top_k_top_p(probabilities, sampling)
    return torch.zeros_like(probabilities).scatter_(1, tokens, top)


def _top_k_top_p(probabilities: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor]:
    """The top-k probabilities, descending and 0 beyond top-p, and their tokens. Both are [rows, top_k]."""
    top, tokens = probabilities.topk(min(sampling.top_k or probabilities.shape[1], probabilities.shape[1]))
    return top.masked_fill(top.cumsum(-1) - top > sampling.top_p, 0), tokens
