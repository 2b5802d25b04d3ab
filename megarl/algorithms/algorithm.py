"""The `algorithm` section made into objects: an estimator, a loss and a KL penalty."""

from dataclasses import replace
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from megarl.algorithms.estimators import CENTRED, ESTIMATORS
from megarl.algorithms.experience import Experience
from megarl.algorithms.losses import LOSSES, PolicyLoss
from megarl.batching.batch import Batch
from megarl.config import Config
from megarl.errors import UserError
from megarl.kernels import ops_for, torch_ops
from megarl.kernels.types import Clipping
from megarl.plugins import load_plugin
from megarl.samples import SampleIndex


class Scorer(Protocol):
    def logprobs(self, batch: Batch) -> Tensor: ...


class Algorithm:
    def __init__(self, config: Config) -> None:
        self._config = algorithm = config.algorithm
        self._constant_length = config.rollout.max_new_tokens
        self._estimator = load_plugin(algorithm.estimator, "algorithm.estimator", ESTIMATORS)
        self.needs_groups: bool = getattr(self._estimator, "needs_groups", True)
        self.needs_critic: bool = getattr(self._estimator, "needs_critic", False)
        self.needs_reference = algorithm.kl_coef > 0
        self.loss = PolicyLoss(load_plugin(algorithm.loss, "algorithm.loss", LOSSES), algorithm)
        self.metrics: dict[str, float] = {}  # of the last `observe`
        self._kl_coef = algorithm.kl_coef
        self._given: Tensor | None = None
        self._may_skip = (
            config.train.skip_zero_advantage
            and algorithm.estimator in CENTRED
            and algorithm.loss in LOSSES
            and not (algorithm.kl_coef or algorithm.entropy_coef)
        )
        if self.needs_groups and config.rollout.group_size < 2 and not config.rollout.replay:
            raise UserError(
                f"{algorithm.estimator} compares the episodes of a prompt, "
                "so rollout.group_size must be 2 or more"
            )

    def skippable(self, index: SampleIndex) -> np.ndarray:
        """[episodes] Those whose loss and gradient the metadata shows to be 0.

        One always remains, on which the logprob gap and the entropy are measured.
        """
        if not self._may_skip:
            return np.zeros(len(index.returns), bool)
        centred = torch_ops.group_advantages(
            torch.tensor(index.returns), torch.tensor(index.group_offsets), None
        )
        idle = (centred == 0).numpy()
        idle[0] &= not idle.all()
        return idle

    def state_dict(self) -> dict[str, float]:
        return {"kl_coef": self._kl_coef}

    def load_state_dict(self, state: dict[str, float]) -> None:
        self._kl_coef = state["kl_coef"]

    def observe(
        self, batch: Batch, actor: Scorer, reference: Scorer | None, values: Tensor | None = None
    ) -> Experience:
        """Runs only the forward passes that this algorithm needs before it can estimate advantages."""
        if self.needs_critic and values is None:
            raise UserError(f"{self._config.estimator} needs a critic: use the ppo or stepwise recipe")
        experience = Experience(
            batch, batch.rewards, values, None, reference.logprobs(batch) if reference else None
        )
        if reference and self._config.kl_in == "reward":
            return self._penalise(replace(experience, old_logprobs=actor.logprobs(batch)))
        return experience

    def advantages(self, experience: Experience) -> Tensor:
        advantages = self._estimator(experience, self._config)
        if not isinstance(advantages, Tensor) or advantages.shape != experience.rewards.shape:
            raise UserError("algorithm.estimator must return a tensor with one advantage for each token")
        advantages = advantages.to(experience.rewards)
        self._given = advantages.clone() if experience.batch.skipped.any() else None
        return advantages

    def gave(self, advantages: Tensor) -> bool:
        """Whether these are the estimator's latest, on which `skippable` relies."""
        return self._given is not None and torch.equal(advantages, self._given)

    def value_targets(self, experience: Experience) -> Tensor:
        """The lambda-returns."""
        assert experience.values is not None
        return experience.values + experience.discount(
            self._config.gamma, self._config.lam, experience.values
        )

    def weights(self, batch: Batch) -> Tensor:
        """[trained] Each token's share in the loss of its optimizer step. The denominators are global."""
        index = batch.index
        tokens = np.bincount(index.episode, index.trained)
        weights = np.empty(len(tokens))
        for update in batch.updates:
            episodes = np.unique(index.episode[update.samples])
            denominators = {
                "token_mean": tokens[episodes].sum(),
                "episode_mean": len(episodes) * tokens[episodes],
                "constant": len(episodes) * self._constant_length,
            }
            weights[episodes] = 1 / denominators[self._config.aggregation]
        return torch.tensor(weights).to(batch.rewards)[batch.episode]

    def _penalise(self, experience: Experience) -> Experience:
        config, old, batch = self._config, experience.old_logprobs, experience.batch
        assert old is not None
        order = int((config.kl_estimator or "k1")[1])
        kl = (
            ops_for(old)
            .clipped_terms(
                old, old, torch.zeros_like(old), experience.reference_logprobs, Clipping(0.0, 2.0), 1.0, order
            )
            .kl
        )
        penalised = replace(experience, rewards=experience.rewards - self._kl_coef * kl)
        self.metrics = {"reward/kl": experience.mean(kl), "reward/kl_coef": self._kl_coef}
        # The controller of Ziegler et al., Fine-Tuning Language Models, 2019.
        if config.kl_target and np.isfinite(self.metrics["reward/kl"]):
            error = min(max(self.metrics["reward/kl"] / config.kl_target - 1, -0.2), 0.2)
            self._kl_coef *= 1 + error * min(len(batch.index.returns) / config.kl_horizon, 1)
        return penalised
