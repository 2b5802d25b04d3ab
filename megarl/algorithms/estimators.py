"""Estimators turn a batch's rewards into an advantage for each trained token."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from megarl.batching.batch import Batch
from megarl.config import Config
from megarl.errors import UserError
from megarl.kernels import ops_for


@dataclass(frozen=True)
class Estimator:
    advantages: Callable[[Batch], Tensor]  # returns [trained]
    needs_groups: bool  # it compares a prompt's episodes, so it may see complete groups only


def grpo(batch: Batch) -> Tensor:
    """`(R - mean) / (std + 1e-6)` over the group's returns, `std` with n - 1, on every sampled token.

    Shao et al., DeepSeekMath, 2024.
    """
    returns = torch.tensor(batch.index.returns, device=batch.episode.device)
    offsets = torch.tensor(batch.index.group_offsets, device=returns.device)
    return ops_for(returns).group_advantages(returns, offsets, 1e-6)[batch.episode]


ESTIMATORS = {"grpo": Estimator(grpo, needs_groups=True)}


def load_estimator(config: Config) -> Estimator:
    name = config.algorithm.estimator
    if name not in ESTIMATORS:
        raise UserError(f"algorithm.estimator must be one of {', '.join(ESTIMATORS)}, not {name!r}")
    estimator = ESTIMATORS[name]
    if estimator.needs_groups and config.rollout.group_size < 2 and not config.rollout.replay:
        raise UserError(f"{name} compares the episodes of a prompt, so rollout.group_size must be 2 or more")
    return estimator
