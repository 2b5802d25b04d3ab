"""`algorithm.importance=auto`: whether a loss needs megarl to weigh its tokens by `old / engine`."""

import inspect
from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor

from megarl.algorithms.config import AlgorithmConfig
from megarl.algorithms.losses import LOSSES, PolicyTokens
from megarl.columns import ROLLOUT_LOGPROBS
from megarl.errors import UserError, first_line
from megarl.objective import OLD_LOGPROBS, read_losses
from megarl.plugins import load_plugin


def carries_own_weight(config: AlgorithmConfig) -> bool:
    """Whether the loss already divides by the engine's probability, so that megarl must not.

    It may say so in its attribute `has_importance_weight`. Otherwise, if its file names the engine's
    logprobs, it is tried on made-up tokens: a weight makes the gradient follow a small change of those
    logprobs, whereas a mask or a metric does not.
    """
    loss = load_plugin(config.loss, "algorithm.loss", LOSSES)
    if (declared := getattr(loss, "has_importance_weight", None)) is not None:
        return bool(declared)
    with suppress(OSError, TypeError):  # it has no source
        if loss in LOSSES.values() or ROLLOUT_LOGPROBS.name not in inspect.getsource(
            inspect.getmodule(loss) or loss
        ):
            return False
    try:
        return not torch.allclose(
            _gradient(loss, config, 0.0), _gradient(loss, config, 0.01), rtol=1e-5, atol=0
        )
    except Exception as error:  # whatever the user's loss raises
        raise UserError(
            f"algorithm.importance=auto cannot tell whether {config.loss} divides by the engine's "
            f"probability ({first_line(error)}). Set the function's has_importance_weight to True or False"
        ) from error


def _gradient(loss: Callable[..., object], config: AlgorithmConfig, shift: float) -> Tensor:
    old, advantages = torch.tensor([-0.5, -1.0, -1.5, -2.0]), torch.tensor([1.0, -1.0, 0.5, -0.5])
    logprobs, engine = old.clone().requires_grad_(), old + 0.02 + shift
    columns = {OLD_LOGPROBS: old, ROLLOUT_LOGPROBS.name: engine, "advantages": advantages}
    turn = torch.zeros(4, dtype=torch.long)
    tokens = PolicyTokens(logprobs, -logprobs, columns, turn, old, engine, old, advantages)
    with torch.random.fork_rng(devices=[]):
        total = read_losses(loss(tokens, config), logprobs, "algorithm.loss").loss.sum()
    return torch.autograd.grad(total, logprobs)[0]
