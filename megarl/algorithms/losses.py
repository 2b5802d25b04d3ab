"""Policy losses: functions of per-token logprobs, which never see logits."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

from torch import Tensor

from megarl.config import AlgorithmConfig
from megarl.errors import UserError
from megarl.kernels import ops_for


@dataclass(frozen=True)
class PolicyTokens:
    """Some trained tokens. Every field is [tokens], in fp32; the first two carry gradients."""

    logprobs: Tensor
    entropy: Tensor
    old_logprobs: Tensor  # of the policy before this rollout's first optimizer step
    rollout_logprobs: Tensor  # the engine's
    reference_logprobs: Tensor | None
    advantages: Tensor


@dataclass(frozen=True)
class TokenLosses:
    loss: Tensor  # [tokens]
    metrics: Mapping[str, Tensor] = field(default_factory=dict)  # [tokens] each, logged as means


Loss = Callable[[PolicyTokens], TokenLosses]


def clipped(tokens: PolicyTokens, config: AlgorithmConfig) -> TokenLosses:
    """`-min(r A, clip(r) A)` (Schulman et al., PPO, 2017), plus `kl_coef` times the k3 estimate of KL."""
    logprobs = tokens.logprobs.detach()
    terms = ops_for(logprobs).clipped_terms(
        logprobs,
        tokens.old_logprobs,
        tokens.advantages,
        tokens.reference_logprobs,
        1 - config.clip_low,
        1 + config.clip_high,
        config.kl_coef,
    )
    metrics = {"clip_fraction": terms.clipped}
    if tokens.reference_logprobs is not None:
        metrics["kl"] = terms.kl
    # The second term is 0, and gives autograd the derivative that the kernel found.
    return TokenLosses(terms.loss + terms.slope * (tokens.logprobs - logprobs), metrics)


LOSSES = {"clipped": clipped}


def load_loss(config: AlgorithmConfig) -> Loss:
    if config.loss not in LOSSES:
        raise UserError(f"algorithm.loss must be one of {', '.join(LOSSES)}, not {config.loss!r}")
    return partial(LOSSES[config.loss], config=config)
