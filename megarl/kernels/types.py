"""The arguments and results of the Triton kernels and their torch references."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

NO_LOGIT = -1e30
"""The maximum over a shard that holds only padding. It is finite so that differences stay defined."""


@dataclass(frozen=True)
class RaggedTensor:
    """A list of variable length for each token. Token `t` has `items[starts[t]:stops[t]]`."""

    items: Tensor
    starts: Tensor  # [tokens]
    stops: Tensor  # [tokens]
    longest: int  # no list is longer

    def __getitem__(self, tokens: slice) -> "RaggedTensor":
        return RaggedTensor(self.items, self.starts[tokens], self.stops[tokens], self.longest)

    def padded(self) -> tuple[Tensor, Tensor]:
        """The lists padded with arbitrary items, and a mask of the real items. Both are [tokens, longest]."""
        indices = self.starts[:, None] + torch.arange(self.longest, device=self.starts.device)
        return self.items[indices.clamp(max=len(self.items) - 1)], indices < self.stops[:, None]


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
