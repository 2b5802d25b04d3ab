"""Finds out whether a loss applies its own importance weight, and whether it reads the sampler's logprobs."""

from collections.abc import Callable

import torch
from torch import Tensor

from megarl.algorithms.losses import LOSSES, PolicyTokens
from megarl.columns import ROLLOUT_LOGPROBS, SAMPLER_TOKENS, SAMPLER_TOP, SAMPLING_SUPPORT
from megarl.config.algorithm import AlgorithmConfig
from megarl.errors import UserError, first_line
from megarl.objective import OLD_LOGPROBS, read_losses
from megarl.plugins import load_plugin, source_file


def carries_own_weight(config: AlgorithmConfig) -> bool:
    """Whether the loss already divides by the engine's probability, in which case megarl must not.

    A loss can declare this in its attribute `has_importance_weight`. Otherwise it is run on synthetic tokens.
    With an importance weight, the part of the gradient that comes from the advantages responds to a small
    shift of the engine's logprobs. With a mask, a metric or an added penalty, it does not.
    """
    loss = load_plugin(config.loss, "algorithm.loss", LOSSES)
    if (declared := getattr(loss, "has_importance_weight", None)) is not None or loss in LOSSES.values():
        return bool(declared)
    try:
        base, shifted = (
            _gradient(loss, config, shift, 1) - _gradient(loss, config, shift, 0) for shift in (0, 0.01)
        )
    except Exception as error:  # whatever the user's loss raises
        file = source_file(config.loss)
        if file and ROLLOUT_LOGPROBS.name.encode() not in file.read_bytes() and not reads_sampler(config):
            return False
        raise UserError(
            f"algorithm.importance=auto cannot tell whether {config.loss} divides by the engine's "
            f"probability ({first_line(error)}). Set the function's has_importance_weight to True or False"
        ) from error
    return not torch.allclose(base, shifted, rtol=1e-4, atol=1e-6)


def _gradient(loss: Callable[..., object], config: AlgorithmConfig, shift: float, scale: float) -> Tensor:
    old, advantages = torch.tensor([-0.5, -1.0, -1.5, -2.0]), scale * torch.tensor([1.0, -1.0, 0.5, -0.5])
    logprobs, engine = old.clone().requires_grad_(), old + 0.02 + shift
    columns = {OLD_LOGPROBS: old, ROLLOUT_LOGPROBS.name: engine, "advantages": advantages}
    turn = torch.zeros(4, dtype=torch.long)
    tokens = PolicyTokens(logprobs, -logprobs, columns, turn, old, engine, old, advantages)
    with torch.random.fork_rng(devices=[]):
        total = read_losses(loss(tokens, config), logprobs, "algorithm.loss").loss.sum()
    return torch.autograd.grad(total, logprobs)[0]


def reads_sampler(config: AlgorithmConfig) -> bool:
    """Whether the loss needs the engine's logprobs of more tokens than the sampled one."""
    loss = load_plugin(config.loss, "algorithm.loss", LOSSES)
    return not {SAMPLER_TOKENS, SAMPLER_TOP[0], SAMPLING_SUPPORT.name}.isdisjoint(
        getattr(loss, "logprobs_at", ())
    )
