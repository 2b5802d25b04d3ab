"""The arguments and results of the Triton kernels and their torch references."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

NO_LOGIT = -1e30
"""The maximum over a shard that holds only padding. It is finite so that differences stay defined."""

NO_ID, NO_LOGPROB = -1, -1e30
"""The padding in lists of ids and of their logprobs. Its probability is 0, and 0 times it is 0."""


@dataclass(frozen=True)
class RaggedTensor:
    """A list of variable length for each token. Token `t` has `items[starts[t]:stops[t]]`."""

    items: Tensor
    starts: Tensor  # [tokens]
    stops: Tensor  # [tokens]
    longest: int  # no list is longer
    has_empty: bool = False  # whether a list may be empty

    def __getitem__(self, tokens: slice) -> "RaggedTensor":
        return replace(self, starts=self.starts[tokens], stops=self.stops[tokens])

    @property
    def is_empty(self) -> Tensor:
        """[tokens, 1]"""
        return (self.starts == self.stops)[:, None]

    def padded(self) -> tuple[Tensor, Tensor]:
        """The lists padded with arbitrary items, and a mask of the real items. Both are [tokens, longest]."""
        indices = self.starts[:, None] + torch.arange(self.longest, device=self.starts.device)
        return self.items[indices.clamp(max=len(self.items) - 1)], indices < self.stops[:, None]

    def filled(self, width: int) -> Tensor:
        """[tokens, width] The lists, padded with `NO_ID` or `NO_LOGPROB`."""
        items, is_real = replace(self, longest=width).padded()
        return items.where(is_real, NO_LOGPROB if items.is_floating_point() else NO_ID)

    def contains(self, values: Tensor) -> Tensor:
        """[tokens, n] Whether each of `values` [tokens, n] is in its token's list."""
        ordered = self.filled(self.longest).to(values.dtype).sort().values
        places = torch.searchsorted(ordered, values.contiguous()).clamp(max=self.longest - 1)
        return ordered.gather(1, places) == values


@dataclass(frozen=True)
class Softmax:
    """Each token's distribution over the vocabulary or its sampling support. Fields are fp32 [tokens]."""

    peak: Tensor  # the largest scaled logit
    log_mass: Tensor  # log of the sum of exp(scaled logit - peak)
    logprobs: Tensor  # of the labels
    entropy: Tensor


@dataclass(frozen=True)
class Clipping:
    """Bounds on the ratio: `high` for a positive advantage, `low` and `dual` for a negative one."""

    low: float
    high: float
    dual: float = math.inf


@dataclass(frozen=True)
class ClippedTerms:
    """The clipped policy loss and its derivative. All fields are [tokens], in fp32."""

    loss: Tensor
    slope: Tensor  # d loss / d logprob
    clipped: Tensor  # 1 where clipping removed the policy gradient


@dataclass(frozen=True)
class KLTerms:
    """A KL estimate and its derivative. Both fields are [tokens], in fp32."""

    kl: Tensor
    slope: Tensor  # d kl / d logprob
