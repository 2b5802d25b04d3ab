"""The terms of the actor's and the critic's losses. They take per-token scores, and never see logits."""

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
    """The input of the policy loss in `algorithm.loss`. Each tensor has an entry for each token."""

    old_logprobs: Tensor  # of the policy before this rollout's first optimizer step
    rollout_logprobs: Tensor  # the engine's
    reference_logprobs: Tensor | None  # only if the KL term is in the loss
    advantages: Tensor  # times any importance weights


def clipped(tokens: PolicyTokens, config: AlgorithmConfig) -> TokenLosses:
    """`-min(r A, clip(r) A)` (Schulman et al., PPO, 2017)."""
    logprobs = tokens.logprobs.detach()
    clipping = Clipping(1 - config.clip_low, 1 + config.clip_high, config.dual_clip or math.inf)
    terms = ops_for(logprobs).clipped_terms(logprobs, tokens.old_logprobs, tokens.advantages, clipping)
    loss = _with_slope(terms.loss, terms.slope, tokens.logprobs)
    return TokenLosses(loss, {"clip_fraction": terms.clipped})


def gspo(tokens: PolicyTokens, config: AlgorithmConfig) -> TokenLosses:
    """`clipped`, with each token's ratio replaced by its turn's geometric mean (Zheng et al., GSPO, 2025)."""
    logprobs = tokens.logprobs.detach()
    mean_log_ratio = tokens.turn_mean(logprobs - tokens.old_logprobs)
    return clipped(replace(tokens, old_logprobs=logprobs - mean_log_ratio), config)


def cispo(tokens: PolicyTokens, config: AlgorithmConfig) -> TokenLosses:
    """`-stop_gradient(clip(r)) A logprob`, so that no token loses its gradient (MiniMax-M1, 2025)."""
    ratio = (tokens.logprobs.detach() - tokens.old_logprobs).exp()
    weight = ratio.clamp(1 - config.clip_low, 1 + config.clip_high)
    loss = -weight * tokens.advantages * tokens.logprobs
    return TokenLosses(loss, {"clip_fraction": (weight != ratio).float()})


LOSSES = {"clipped": clipped, "gspo": gspo, "cispo": cispo}
TOKENWISE = (clipped, cispo)
"""The losses in which no token's loss depends on another token."""


def policy_term(loss: Callable[..., object], config: AlgorithmConfig, tokens: Tokens) -> TokenLosses:
    """A built-in or user's policy loss, called with the advantages multiplied by any importance weights."""
    columns, metrics = tokens.columns, {}
    old, rollout, advantages = columns[OLD_LOGPROBS], columns[ROLLOUT_LOGPROBS.name], columns[ADVANTAGES]
    if config.importance != "none":
        ratio, cap = (old - rollout).exp(), config.importance_cap
        if config.importance == "truncate":
            weights = ratio.clamp(max=cap)
        else:
            weights = ratio.where((ratio <= cap) & (ratio >= 1 / cap), 0)
        advantages = advantages * weights
        metrics["importance_weight"] = weights
    policy_tokens = PolicyTokens(
        **vars(tokens),
        old_logprobs=old,
        rollout_logprobs=rollout,
        reference_logprobs=columns.get(REFERENCE_LOGPROBS),
        advantages=advantages,
    )
    result = read_losses(loss(policy_tokens, config), tokens.logprobs, "algorithm.loss")
    return TokenLosses(result.loss, {**metrics, **result.metrics})


def kl_term(config: AlgorithmConfig, tokens: Tokens) -> TokenLosses:
    """The KL penalty towards the reference model, as a term of the loss."""
    logprobs, reference = tokens.logprobs, tokens.columns[REFERENCE_LOGPROBS]
    terms = estimate_kl(logprobs.detach(), reference, config.kl_estimator or "k3")
    return TokenLosses(config.kl_coef * _with_slope(terms.kl, terms.slope, logprobs), {"kl": terms.kl})


def value_term(clip: float, tokens: Values) -> TokenLosses:
    """PPO's value loss: `max((V - target)^2, (clamp(V, old - clip, old + clip) - target)^2) / 2`."""
    values, old, targets = tokens.values, tokens.columns[OLD_VALUES], tokens.columns[VALUE_TARGETS]
    error = (values - targets).square()
    clipped_error = (values.clamp(old - clip, old + clip) - targets).square()
    is_clipped = clipped_error > error
    loss = 0.5 * torch.where(is_clipped, clipped_error, error)
    return TokenLosses(loss, {"clip_fraction": is_clipped.float()})


def estimate_kl(logprobs: Tensor, reference_logprobs: Tensor, estimator: str) -> KLTerms:
    """Each token's KL by the estimator `k1`, `k2` or `k3` (Schulman, Approximating KL Divergence, 2020)."""
    return ops_for(logprobs).kl_terms(logprobs, reference_logprobs, _KL_ORDERS[estimator])


def _with_slope(value: Tensor, slope: Tensor, logprobs: Tensor) -> Tensor:
    """Returns `value`, made differentiable in `logprobs` with the derivative `slope` from a kernel."""
    return value + slope * (logprobs - logprobs.detach())
