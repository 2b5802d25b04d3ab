"""Draws tokens from logits, with randomness that the caller supplies."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from megarl.engines.protocol import Sampling

# A running sum cannot be vectorised, so it goes over blocks of this many tokens, and then within one.
_BLOCK = 128


@dataclass(frozen=True)
class Drawn:
    logits: Tensor  # [rows, vocab]
    tokens: Tensor  # [rows]
    logprobs: Tensor  # [rows]
    kept: Tensor | None = None  # [rows, top_k], if the sampling returns them


def sample(logits: Tensor, sampling: Sampling, draws: Tensor) -> tuple[Tensor, Tensor]:
    """Tokens and their logprobs from `logits` [rows, vocab], by inverting the CDF at `draws` in [0, 1)."""
    scaled = logits if sampling.temperature in (0, 1) else logits / sampling.temperature
    probabilities = scaled.softmax(-1)
    if sampling.temperature == 0:
        tokens = logits.argmax(-1, keepdim=True)
    else:
        kept = _truncate(probabilities, sampling)
        if padding := -kept.shape[1] % _BLOCK:
            kept = F.pad(kept, (0, padding))
        blocks = kept.unflatten(1, (-1, _BLOCK))
        block, draws = _invert(blocks.sum(-1), draws[:, None])
        within, _ = _invert(blocks.take_along_dim(block[:, :, None], 1)[:, 0], draws)
        tokens = (block * _BLOCK + within).clamp(max=logits.shape[1] - 1)
    return tokens[:, 0], probabilities.gather(1, tokens)[:, 0].log()


def sample_from_support(logits: Tensor, sampling: Sampling, draws: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """As `sample`, with logprobs over the kept sets. Also returns those: [rows, top_k], filled with -1."""
    top, ids = _likeliest((logits / sampling.temperature).softmax(-1), sampling)
    column, _ = _invert(top, draws[:, None])
    logprobs = (top.gather(1, column)[:, 0] / top.sum(-1)).log()
    return ids.gather(1, column)[:, 0], logprobs, ids.int().where(top > 0, -1)


def draw(logits: Tensor, sampling: Sampling, draws: Tensor) -> Drawn:
    if sampling.returns_support:
        return Drawn(logits, *sample_from_support(logits, sampling, draws))
    return Drawn(logits, *sample(logits, sampling, draws))


def _invert(masses: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
    """[rows, 1] each: the column into which a draw falls, and how far into it, which is a draw again."""
    cumulative = masses.cumsum(-1, dtype=torch.float64)
    target = draws.clamp(0, 1 - 1e-15) * cumulative[:, -1:]
    column = torch.searchsorted(cumulative, target, right=True).clamp(max=masses.shape[1] - 1)
    return column, 1 - (cumulative.gather(1, column) - target) / masses.gather(1, column)


def _truncate(probabilities: Tensor, sampling: Sampling) -> Tensor:
    if sampling.top_k is None and sampling.top_p == 1:
        return probabilities
    top, tokens = _likeliest(probabilities, sampling)
    return torch.zeros_like(probabilities).scatter_(1, tokens, top)


def _likeliest(probabilities: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor]:
    """[rows, top_k] each: falling probabilities, which are 0 beyond top-p, and their tokens."""
    top, tokens = probabilities.topk(min(sampling.top_k or probabilities.shape[1], probabilities.shape[1]))
    return top.masked_fill(top.cumsum(-1) - top > sampling.top_p, 0), tokens
