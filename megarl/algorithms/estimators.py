"""Advantage estimators, which turn an `Experience` into an advantage for each trained token."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from megarl.algorithms.experience import Experience
from megarl.config.algorithm import AlgorithmConfig
from megarl.kernels import ops_for
from megarl.samples import ROUNDING, without_rounding_noise

Estimator = Callable[[Experience, AlgorithmConfig], Tensor]

ESTIMATORS: dict[str, Estimator] = {}
CENTRED = ("grpo", "dr_grpo", "rloo")
"""The estimators under which an episode has an advantage of 0 if its return equals its group's mean."""


def _estimator(needs_groups: bool, needs_critic: bool = False) -> Callable[[Estimator], Estimator]:
    """Registers an estimator. With `needs_groups` it compares episodes, so it gets only complete groups."""

    def register(function: Any) -> Estimator:
        function.needs_groups, function.needs_critic = needs_groups, needs_critic
        return ESTIMATORS.setdefault(function.__name__, function)

    return register


@_estimator(needs_groups=False)
def none(experience: Experience, config: AlgorithmConfig) -> Tensor:
    """An advantage of 0, so that only the teacher's term remains."""
    return torch.zeros_like(experience.rewards)


@_estimator(needs_groups=True)
def grpo(experience: Experience, config: AlgorithmConfig) -> Tensor:
    """`(R - mean) / (std + 1e-6)` over the group, `std` with n - 1 (Shao et al., DeepSeekMath, 2024)."""
    return experience.centre(eps=1e-6)


@_estimator(needs_groups=True)
def dr_grpo(experience: Experience, config: AlgorithmConfig) -> Tensor:
    """`R - mean` over the group (Liu et al., Understanding R1-Zero-Like Training, 2025)."""
    return experience.centre()


@_estimator(needs_groups=True)
def rloo(experience: Experience, config: AlgorithmConfig) -> Tensor:
    """`R` minus the mean of the group's other returns (Ahmadian et al., Back to Basics, 2024)."""
    sizes = np.diff(experience.batch.index.group_offsets)
    factors = torch.tensor(np.repeat(sizes / np.maximum(sizes - 1, 1), sizes)).to(experience.rewards)
    return experience.centre() * factors[experience.batch.episode]


@_estimator(needs_groups=True)
def reinforce_baseline(experience: Experience, config: AlgorithmConfig) -> Tensor:
    """`R - mean` over the group, whitened over all tokens (Hu et al., REINFORCE++, 2025)."""
    return experience.whiten(experience.centre())


@_estimator(needs_groups=True)
def gdpo(experience: Experience, config: AlgorithmConfig) -> Tensor:
    """`sum_k weight_k (R_k - mean_k) / (std_k + 1e-6)`, whitened over all tokens (Liu et al., GDPO, 2026).

    Each reward function `k` is normalised in its group apart from the others. What else a return holds,
    such as an environment's rewards, counts as one more function. A missing score is the least of 0 and the
    group's scores.
    """
    returns, offsets = experience.returns, experience.batch.index.group_offsets
    groups, rest, size = torch.tensor(offsets, device=returns.device), returns, returns.abs()

    def normalised(scores: Tensor) -> Tensor:
        exact = torch.tensor(without_rounding_noise(scores.cpu().numpy(), offsets)).to(returns)
        return ops_for(exact).group_advantages(exact, groups, 1e-6)

    total = torch.zeros_like(returns)
    for name, scores in experience.function_rewards.items():
        weight = experience.reward_weights.get(name, 1.0)
        signed, given = scores * math.copysign(1, weight), scores.nan_to_num(0) * weight
        lowest = np.minimum.reduceat(signed.nan_to_num(0).cpu().numpy(), offsets[:-1]).repeat(
            np.diff(offsets)
        )
        total += abs(weight) * normalised(signed.where(~signed.isnan(), torch.tensor(lowest).to(returns)))
        rest, size = rest - given, size + given.abs()
    total += normalised(rest.where(rest.abs() > 4 * ROUNDING * size, 0))
    return experience.whiten(total[experience.batch.episode])


@_estimator(needs_groups=False)
def reinforce_pp(experience: Experience, config: AlgorithmConfig) -> Tensor:
    """Each token's discounted return, whitened over all tokens (Hu et al., REINFORCE++, 2025)."""
    return experience.whiten(experience.discount(config.gamma))


@_estimator(needs_groups=False, needs_critic=True)
def gae(experience: Experience, config: AlgorithmConfig) -> Tensor:
    """`sum (gamma lam)^k delta[t + k]`, whitened over all tokens (Schulman et al., GAE, 2016)."""
    return experience.whiten(experience.discount(config.gamma, config.lam, experience.values))


@_estimator(needs_groups=True)
def turn_returns(experience: Experience, config: AlgorithmConfig) -> Tensor:
    """`G[t] = r[t] + gamma G[t + 1]` over turns, minus the group's mean `G[t]`, on each token of turn `t`.

    An episode that has already ended counts with a `G[t]` of 0, so all episodes weigh the same in the
    baseline.
    """
    batch, index = experience.batch, experience.batch.index
    first_turns = batch.turn[batch.episode_offsets[:-1]]
    turn_in_episode = batch.turn - first_turns.repeat_interleave(batch.episode_offsets.diff())
    turns = batch.reduce(int(turn_in_episode.max()) + 1 if len(turn_in_episode) else 0, max)

    # Each token's cell in a flattened table of [episodes, turns].
    cells = batch.episode * turns + turn_in_episode
    local_rewards = experience.rewards.new_zeros(len(index.returns) * turns)
    local_rewards.index_add_(0, cells, experience.rewards)
    rewards = experience.total(local_rewards).to(local_rewards)

    ops, device = ops_for(rewards), rewards.device
    episode_starts = torch.arange(0, len(rewards) + 1, turns, device=device)
    returns = ops.gae(rewards, None, episode_starts, config.gamma, 1.0).view(-1, turns)
    groups = torch.tensor(index.group_offsets, device=device)
    centred = [ops.group_advantages(at_one_turn, groups, None) for at_one_turn in returns.T]
    return torch.stack(centred, 1).flatten()[cells]
