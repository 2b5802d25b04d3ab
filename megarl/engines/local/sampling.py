"""Draws tokens from logits, with randomness that the caller supplies."""

import torch
import torch.nn.functional as F
from torch import Tensor

from megarl.engines.protocol import Sampling

# A running sum cannot be vectorised, so it goes over blocks of this many tokens, and then within one.
_BLOCK = 128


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


def _invert(masses: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
    """[rows, 1] each: the column into which a draw falls, and how far into it, which is a draw again."""
    cumulative = masses.cumsum(-1, dtype=torch.float64)
    target = draws.clamp(0, 1 - 1e-15) * cumulative[:, -1:]
    column = torch.searchsorted(cumulative, target, right=True).clamp(max=masses.shape[1] - 1)
    return column, 1 - (cumulative.gather(1, column) - target) / masses.gather(1, column)


def _truncate(probabilities: Tensor, sampling: Sampling) -> Tensor:
    if sampling.top_k is None and sampling.top_p == 1:
        return probabilities
    top, tokens = probabilities.topk(min(sampling.top_k or probabilities.shape[1], probabilities.shape[1]))
    top = top.masked_fill(top.cumsum(-1) - top > sampling.top_p, 0)
    return torch.zeros_like(probabilities).scatter_(1, tokens, top)
