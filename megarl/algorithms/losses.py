"""The terms of the actor's and the critic's losses. They take per-token scores, and never see logits."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from megarl.columns import ROLLOUT_LOGPROBS, SAMPLER_LOGPROBS, SAMPLER_TOKENS, SUPPORT_LOGPROBS, TEACHER_TOP
from megarl.config.algorithm import AlgorithmConfig
from megarl.kernels import ops_for
from megarl.kernels.types import Clipping, KLTerms
from megarl.objective import OLD_LOGPROBS, TokenLosses, Tokens, Values, read_losses

ADVANTAGES, REFERENCE_LOGPROBS = "advantages", "reference_logprobs"
OLD_VALUES, VALUE_TARGETS = "old_values", "value_targets"

_KL_ORDERS = {"k1": 1, "k2": 2, "k3": 3}
_DPPO_CAP = 20.0  # as in verl; `algorithm.dual_clip` replaces it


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


def dppo(tokens: PolicyTokens, config: AlgorithmConfig) -> TokenLosses:
    """`-stop_gradient(min(p / q, 20)) A log p`, or 0 once `p` has left a trust region around `q`.

    `q` is the engine's probability. The region ends at `q + clip_high` where `A` is positive, and else at
    `q - clip_low`: a bound on the binary total variation (Qi et al., DPPO, arXiv 2602.04879).
    """
    logprobs, advantages = tokens.logprobs.detach(), tokens.advantages
    moved = logprobs.exp() - tokens.rollout_logprobs.exp()
    is_outside = torch.where(advantages > 0, moved > config.clip_high, moved < -config.clip_low)
    ratio = (logprobs - tokens.rollout_logprobs).exp().clamp(max=config.dual_clip or _DPPO_CAP)
    loss = -ratio.masked_fill(is_outside, 0) * advantages * tokens.logprobs
    return TokenLosses(loss, {"clip_fraction": (is_outside & (advantages != 0)).float()})


def centered(tokens: PolicyTokens, config: AlgorithmConfig) -> TokenLosses:
    """`-A (w(a) log p(a) - sum_v q(v) w(v) log p(v))`, without a gradient through `w` (arXiv 2609.20807).

    `w` is `p / q` within a factor of `importance_cap` of 1, and else 0. The sum is over the sampling support,
    or over the engine's likeliest tokens. In the second case, `q` is taken to be proportional to `p` on the
    other tokens. Their part of the sum then has the gradient of `-p(v) log p(v)` over the likeliest, or none.
    """

    def is_kept(p: Tensor, q: Tensor) -> Tensor:
        return (p <= q * config.importance_cap) & (p >= q / config.importance_cap)

    listed, ratio = (
        tokens.logprobs_at[SAMPLER_TOKENS],
        (tokens.logprobs.detach() - tokens.rollout_logprobs).exp(),
    )
    p, q = listed.detach().exp(), tokens.columns[SAMPLER_LOGPROBS].exp()
    coefficients = p * is_kept(p, q)  # q w
    if SUPPORT_LOGPROBS.name not in tokens.columns:
        tails = (1 - p.sum(1)).clamp(min=0), (1 - q.sum(1)).clamp(min=torch.finfo(q.dtype).tiny)
        coefficients = coefficients - p * is_kept(*tails)[:, None]
    weight = ratio.where(is_kept(ratio, torch.ones_like(ratio)), 0)
    loss = -tokens.advantages * (weight * tokens.logprobs - (coefficients * listed).sum(1))
    return TokenLosses(loss, {"clip_fraction": (weight == 0).float(), "sampler_mass": q.sum(1)})


vars(dppo).update(has_importance_weight=True)
vars(centered).update(has_importance_weight=True, logprobs_at=(SAMPLER_TOKENS,))

LOSSES = {"clipped": clipped, "gspo": gspo, "cispo": cispo, "dppo": dppo, "centered": centered}
TOKENWISE = (clipped, cispo, dppo, centered)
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


def teacher_term(coef: float, tokens: Tokens) -> TokenLosses:
    """`sum_v p(v) stop_gradient(log p(v) - log teacher(v))` over the teacher's likeliest tokens.

    This is their exact part of the gradient of KL(policy || teacher). A sampled token that is not among them
    gives an estimate of the rest, through its advantage.
    """
    listed, teacher = tokens.logprobs_at[TEACHER_TOP[0]], tokens.columns[TEACHER_TOP[1]]
    p = listed.exp()
    return TokenLosses(coef * (p * (listed.detach() - teacher)).sum(1), {"mass_on_teacher_tokens": p.sum(1)})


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
