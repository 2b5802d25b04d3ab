"""What the kernels and their twins take and return."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

NO_LOGIT = -1e30
"""The maximum over a shard that holds only padding. It is finite so that differences stay defined."""


@dataclass(frozen=True)
class RaggedTensor:
    """A list for each token. That of token `t` is `items[starts[t]:stops[t]]`."""

    items: Tensor
    starts: Tensor  # [tokens]
    stops: Tensor  # [tokens]
    longest: int  # no list is longer

    def __getitem__(self, tokens: slice) -> "RaggedTensor":
        return RaggedTensor(self.items, self.starts[tokens], self.stops[tokens], self.longest)

    def padded(self) -> tuple[Tensor, Tensor]:
        """[tokens, longest] each: the lists, filled up with other tokens' items; and which are their own."""
        places = self.starts[:, None] + torch.arange(self.longest, device=self.starts.device)
        return self.items[places.clamp(max=len(self.items) - 1)], places < self.stops[:, None]


@dataclass(frozen=True)
class Softmax:
    """Each row's distribution over the vocabulary, or its kept set. All fields are [tokens], in fp32."""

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
    """All fields are [tokens], in fp32."""

    loss: Tensor
    slope: Tensor  # d loss / d logprob
    clipped: Tensor  # 1 where clipping removed the policy gradient


@dataclass(frozen=True)
class KLTerms:
    """Both fields are [tokens], in fp32."""

    kl: Tensor
    slope: Tensor  # d kl / d logprob
