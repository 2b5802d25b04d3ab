"""The input of an advantage estimator, with the reductions over DP ranks that estimators use."""

import math
import operator
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from megarl.batching.batch import Batch
from megarl.kernels import ops_for
from megarl.samples import without_rounding_noise


@dataclass(frozen=True, eq=False)
class Experience:
    """A batch with its rewards, and with the values and logprobs that the estimator needs.

    Tensors are [trained]: this DP rank's sampled tokens, whole episodes one after another.

    All ranks must call its methods together. Values and logprobs are valid only on the last pipeline stage,
    which is where the loss uses them.
    """

    batch: Batch
    rewards: Tensor  # minus the KL penalty, under `algorithm.kl_in=reward`
    values: Tensor | None = None
    old_logprobs: Tensor | None = None
    reference_logprobs: Tensor | None = None
    metrics: Mapping[str, float] = field(default_factory=dict)  # of the KL penalty and the teacher
    teacher_logprobs: Tensor | None = None
    # With `teacher.top_k`, the teacher's likeliest ids and their logprobs, each [trained, k].
    teacher_top: tuple[Tensor, Tensor] | None = None
    reward_weights: Mapping[str, float] = field(default_factory=dict)  # by the names in `function_rewards`

    @cached_property
    def returns(self) -> Tensor:
        """[episodes] The summed rewards of every rank's episodes. `batch.episode` indexes it."""
        batch, index = self.batch, self.batch.index
        local = np.bincount(batch.episode.cpu(), self.rewards.cpu(), len(index.returns))
        returns = np.where(batch.skipped, index.returns, self.total(torch.tensor(local)).numpy())
        return torch.tensor(without_rounding_noise(returns, index.group_offsets)).to(self.rewards)

    @cached_property
    def function_rewards(self) -> dict[str, Tensor]:
        """[episodes] The scores of each function in `reward.fn`, by its name. NaN where it gave none."""
        scores = [scoring.function_rewards for scoring in self.batch.index.scorings]
        names = dict.fromkeys(name for episode in scores for name in episode)
        by_name = {name: [episode.get(name, math.nan) for episode in scores] for name in names}
        return {name: torch.tensor(values).to(self.rewards) for name, values in by_name.items()}

    @property
    def sources(self) -> list[str]:
        """[episodes] The `data_source` of each episode's row, or the name of its file."""
        return [scoring.source for scoring in self.batch.index.scorings]

    def total(self, values: Tensor) -> Tensor:
        """The elementwise sum of each DP rank's `values`, in fp64 on the host."""
        return torch.tensor(self.batch.reduce(values.double().cpu().numpy(), operator.add))

    def mean(self, values: Tensor) -> float:
        """The mean of a [trained] tensor over all ranks' tokens."""
        return float(self.total(values.double().sum())) / self.batch.trained

    def variance(self, values: Tensor) -> float:
        """The variance of a [trained] tensor over all ranks' tokens, with n - 1 in the denominator."""
        count = self.batch.trained
        return self.mean((values.double() - self.mean(values)).square()) * count / max(count - 1, 1)

    def whiten(self, values: Tensor) -> Tensor:
        """Shifts and scales a [trained] tensor to a mean of 0 and a variance of 1, over all ranks."""
        return (values - self.mean(values)) * (self.variance(values) + 1e-8) ** -0.5

    def centre(self, eps: float | None = None) -> Tensor:
        """Each token's episode return minus its group's mean, divided by `std + eps` if `eps` is given."""
        offsets = torch.tensor(self.batch.index.group_offsets, device=self.returns.device)
        returns = self.returns if eps is None else self._overflow_safe_returns()
        return ops_for(returns).group_advantages(returns, offsets, eps)[self.batch.episode]

    def _overflow_safe_returns(self) -> Tensor:
        """Scales down groups whose squared returns would overflow fp32. Dividing by `std` undoes it."""
        offsets = self.batch.index.group_offsets
        largest = np.maximum.reduceat(np.abs(self.batch.index.returns), offsets[:-1])
        scales = (2.0 ** -np.maximum(np.frexp(largest)[1] - 50, 0)).repeat(np.diff(offsets))
        return self.returns * torch.tensor(scales).to(self.returns)

    def discount(self, gamma: float, lam: float = 1.0, values: Tensor | None = None) -> Tensor:
        """GAE over each episode's sampled tokens, across turns. Without `values`, discounted returns."""
        return ops_for(self.rewards).gae(self.rewards, values, self.batch.episode_offsets, gamma, lam)
