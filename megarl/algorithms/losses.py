"""Policy and value losses: functions of per-token scores, which never see logits."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from megarl.config import AlgorithmConfig
from megarl.errors import UserError
from megarl.kernels import ops_for
from megarl.kernels.types import Clipping


@dataclass(frozen=True)
class PolicyTokens:
    """Some trained tokens. Every field is [tokens]; the first two carry gradients."""

    logprobs: Tensor
    entropy: Tensor
    old_logprobs: Tensor  # of the policy before this rollout's first optimizer step
    rollout_logprobs: Tensor  # the engine's
    reference_logprobs: Tensor | None
    advantages: Tensor
    turn: Tensor  # equal within a turn, and one more in the next

    def turn_mean(self, values: Tensor) -> Tensor:
        """Gives each token the mean of `values` over its turn."""
        turn = self.turn - self.turn[:1]
        sums, counts = (
            torch.zeros_like(values).index_add(0, turn, x) for x in (values, torch.ones_like(values))
        )
        return sums[turn] / counts[turn]


@dataclass(frozen=True)
class TokenLosses:
    loss: Tensor  # [tokens]
    metrics: Mapping[str, Tensor] = field(default_factory=dict)  # [tokens] each, logged as means


def clipped(tokens: PolicyTokens, config: AlgorithmConfig) -> TokenLosses:
    """`-min(r A, clip(r) A)` (Schulman et al., PPO, 2017), and the KL term, in one kernel."""
    logprobs = tokens.logprobs.detach()
    clipping = Clipping(1 - config.clip_low, 1 + config.clip_high, config.dual_clip or math.inf)
    terms = ops_for(logprobs).clipped_terms(
        logprobs,
        tokens.old_logprobs,
        tokens.advantages,
        tokens.reference_logprobs,
        clipping,
        config.kl_coef,
        int((config.kl_estimator or "k3")[1]),
    )
    metrics = {"clip_fraction": terms.clipped}
    if tokens.reference_logprobs is not None:
        metrics["kl"] = terms.kl
    # The second term is 0, and gives autograd the derivative that the kernel found.
    return TokenLosses(terms.loss + terms.slope * (tokens.logprobs - logprobs), metrics)


def gspo(tokens: PolicyTokens, config: AlgorithmConfig) -> TokenLosses:
    """`clipped`, with the geometric mean of a turn's ratios for each of them (Zheng et al., GSPO, 2025)."""
    logprobs = tokens.logprobs.detach()
    return clipped(
        replace(tokens, old_logprobs=logprobs - tokens.turn_mean(logprobs - tokens.old_logprobs)), config
    )


def cispo(tokens: PolicyTokens, config: AlgorithmConfig) -> TokenLosses:
    """`-stop_gradient(clip(r)) A logprob`, so that no token loses its gradient (MiniMax-M1, 2025)."""
    ratio = (tokens.logprobs.detach() - tokens.old_logprobs).exp()
    weight = ratio.clamp(1 - config.clip_low, 1 + config.clip_high)
    return TokenLosses(
        -weight * tokens.advantages * tokens.logprobs, {"clip_fraction": (weight != ratio).float()}
    )


LOSSES = {"clipped": clipped, "gspo": gspo, "cispo": cispo}


@dataclass(frozen=True)
class PolicyLoss:
    """A policy term, with the importance weights, KL term and entropy bonus that all of them share."""

    term: Callable[[PolicyTokens, AlgorithmConfig], TokenLosses | Tensor]
    config: AlgorithmConfig

    @property
    def tokenwise(self) -> bool:
        """No token's loss depends on another's, so it may be given any tokens, not just whole turns."""
        return self.term in (clipped, cispo)

    def __call__(self, tokens: PolicyTokens) -> TokenLosses:
        config, metrics = self.config, {}
        if config.kl_in == "reward":
            tokens = replace(tokens, reference_logprobs=None)
        if config.importance != "none":
            ratio = (tokens.old_logprobs - tokens.rollout_logprobs).exp()
            within = (ratio <= config.importance_cap) & (ratio >= 1 / config.importance_cap)
            weight = (
                ratio.clamp(max=config.importance_cap)
                if config.importance == "truncate"
                else ratio.where(within, 0)
            )
            tokens, metrics = (
                replace(tokens, advantages=tokens.advantages * weight),
                {"importance_weight": weight},
            )
        result = self.term(tokens, config)
        if not isinstance(result, Tensor | TokenLosses):
            raise UserError(f"algorithm.loss must return a tensor, not {type(result).__name__}")
        loss, own = (result, {}) if isinstance(result, Tensor) else (result.loss, result.metrics)
        if loss.shape != tokens.logprobs.shape:
            raise UserError(
                f"algorithm.loss must return one loss for each token, not the shape {tuple(loss.shape)}"
            )
        if tokens.reference_logprobs is not None and self.term not in (clipped, gspo):
            kl = kl_term(tokens, config)
            loss, metrics = loss + kl.loss, metrics | {"kl": kl.metrics["kl"]}
        if config.entropy_coef:
            loss = loss - config.entropy_coef * tokens.entropy
        return TokenLosses(loss, {**metrics, **own})


def kl_term(tokens: PolicyTokens, config: AlgorithmConfig) -> TokenLosses:
    idle = replace(
        tokens, old_logprobs=tokens.logprobs.detach(), advantages=torch.zeros_like(tokens.advantages)
    )
    return clipped(idle, config)


def value_loss(values: Tensor, old_values: Tensor, targets: Tensor, clip: float) -> TokenLosses:
    """Half the larger squared error of the value and of the value kept within `clip` of the old one."""
    plain = (values - targets).square()
    held = (values.clamp(old_values - clip, old_values + clip) - targets).square()
    return TokenLosses(
        0.5 * torch.where(held > plain, held, plain), {"clip_fraction": (held > plain).float()}
    )
