"""The terms of the actor's and the critic's losses: functions of per-token scores, which never see logits."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from megarl.columns import ROLLOUT_LOGPROBS
from megarl.config.algorithm import AlgorithmConfig
from megarl.kernels import ops_for
from megarl.kernels.types import Clipping, KLTerms
from megarl.objective import OLD_LOGPROBS, TokenLosses, Tokens, Values, read_losses

ADVANTAGES, REFERENCE_LOGPROBS = "advantages", "reference_logprobs"
OLD_VALUES, VALUE_TARGETS = "old_values", "value_targets"

_KL_ORDERS = {"k1": 1, "k2": 2, "k3": 3}


@dataclass(frozen=True)
class PolicyTokens(Tokens):
    """What `algorithm.loss` is given."""

    old_logprobs: Tensor  # of the policy before this rollout's first optimizer step
    rollout_logprobs: Tensor  # the engine's
    reference_logprobs: Tensor | None  # with the KL term in the loss
    advantages: Tensor  # times any importance weights


def clipped(tokens: PolicyTokens, config: AlgorithmConfig) -> TokenLosses:
    """`-min(r A, clip(r) A)` (Schulman et al., PPO, 2017)."""
    logprobs = tokens.logprobs.detach()
    clipping = Clipping(1 - config.clip_low, 1 + config.clip_high, config.dual_clip or math.inf)
    terms = ops_for(logprobs).clipped_terms(logprobs, tokens.old_logprobs, tokens.advantages, clipping)
    loss = _with_slope(terms.loss, terms.slope, tokens.logprobs)
    return TokenLosses(loss, {"clip_fraction": terms.clipped})


def gspo(tokens: PolicyTokens, config: AlgorithmConfig) -> TokenLosses:
    """`clipped`, with the geometric mean of a turn's ratios for each of them (Zheng et al., GSPO, 2025)."""
    logprobs = tokens.logprobs.detach()
    mean_log_ratio = tokens.turn_mean(logprobs - tokens.old_logprobs)
    return clipped(replace(tokens, old_logprobs=logprobs - mean_log_ratio), config)


def cispo(tokens: PolicyTokens, config: AlgorithmConfig) -> TokenLosses:
    """`-stop_gradient(clip(r)) A logprob`, so that no token loses its gradient (MiniMax-M1, 2025)."""
    ratio = (tokens.logprobs.detach() - tokens.old_logprobs).exp()
    weight = ratio.clamp(1 - config.clip_low, 1 + config.clip_high)
    return TokenLosses(
        -weight * tokens.advantages * tokens.logprobs, {"clip_fraction": (weight != ratio).float()}
    )


LOSSES = {"clipped": clipped, "gspo": gspo, "cispo": cispo}
TOKENWISE = (clipped, cispo)
"""In these, no token's loss depends on another's."""


@dataclass(frozen=True)
class PolicyTerm:
    """A policy loss, built in or the user's, on advantages that carry the importance weights."""

    loss: Callable[[PolicyTokens, AlgorithmConfig], object]
    config: AlgorithmConfig

    def __call__(self, tokens: Tokens) -> TokenLosses:
        columns, metrics = tokens.columns, {}
        old, rollout, advantages = columns[OLD_LOGPROBS], columns[ROLLOUT_LOGPROBS.name], columns[ADVANTAGES]
        if self.config.importance != "none":
            metrics["importance_weight"] = self._importance_weights((old - rollout).exp())
            advantages = advantages * metrics["importance_weight"]
        given = PolicyTokens(
            **vars(tokens),
            old_logprobs=old,
            rollout_logprobs=rollout,
            reference_logprobs=columns.get(REFERENCE_LOGPROBS),
            advantages=advantages,
        )
        result = read_losses(self.loss(given, self.config), tokens.logprobs, "algorithm.loss")
        return TokenLosses(result.loss, {**metrics, **result.metrics})

    def _importance_weights(self, ratio: Tensor) -> Tensor:
        cap = self.config.importance_cap
        if self.config.importance == "truncate":
            return ratio.clamp(max=cap)
        return ratio.where((ratio <= cap) & (ratio >= 1 / cap), 0)


@dataclass(frozen=True)
class KLTerm:
    coef: float
    estimator: str

    def __call__(self, tokens: Tokens) -> TokenLosses:
        terms = estimate_kl(tokens.logprobs.detach(), tokens.columns[REFERENCE_LOGPROBS], self.estimator)
        return TokenLosses(self.coef * _with_slope(terms.kl, terms.slope, tokens.logprobs), {"kl": terms.kl})


@dataclass(frozen=True)
class EntropyTerm:
    coef: float

    def __call__(self, tokens: Tokens) -> Tensor:
        return -self.coef * tokens.entropy


@dataclass(frozen=True)
class ValueTerm:
    """Half the larger squared error of the value and of the value kept within `clip` of the old one."""

    clip: float

    def __call__(self, tokens: Values) -> TokenLosses:
        values, old, targets = tokens.values, tokens.columns[OLD_VALUES], tokens.columns[VALUE_TARGETS]
        plain = (values - targets).square()
        held = (values.clamp(old - self.clip, old + self.clip) - targets).square()
        is_clipped = held > plain
        return TokenLosses(0.5 * torch.where(is_clipped, held, plain), {"clip_fraction": is_clipped.float()})


def estimate_kl(logprobs: Tensor, reference_logprobs: Tensor, estimator: str) -> KLTerms:
    """`estimator` is `k1`, `k2` or `k3` (Schulman, Approximating KL Divergence, 2020)."""
    return ops_for(logprobs).kl_terms(logprobs, reference_logprobs, _KL_ORDERS[estimator])


def _with_slope(value: Tensor, slope: Tensor, logprobs: Tensor) -> Tensor:
    """`value`, plus a term of 0 that gives autograd the derivative that a kernel has found."""
    return value + slope * (logprobs - logprobs.detach())
