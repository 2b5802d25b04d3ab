"""The `algorithm` section at work: from a batch to advantages, and from those to objectives."""

from dataclasses import replace
from functools import cached_property
from typing import Protocol
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from megarl.algorithms import losses
from megarl.algorithms.estimators import CENTRED, ESTIMATORS
from megarl.algorithms.experience import Experience
from megarl.algorithms.importance import carries_own_weight
from megarl.batching.batch import Batch
from megarl.columns import WEIGHT_VERSIONS
from megarl.config import Config
from megarl.errors import UserError
from megarl.kernels import torch_ops
from megarl.objective import OLD_LOGPROBS, Objective, Term
from megarl.plugins import load_plugin
from megarl.samples import ROUNDING, SampleIndex


class Reference(Protocol):
    def logprobs(self, batch: Batch) -> Tensor: ...


class SamplingPolicy(Protocol):
    """The model whose weights sampled the batch: the actor."""

    def old_logprobs(self, batch: Batch) -> Tensor: ...

    def teacher_logprobs(self, batch: Batch) -> Tensor: ...


class Algorithm:
    """Turns a batch's rewards into advantages, and those into objectives, as the `algorithm` section says.

    In a step, all ranks call `observe`, `advantages` and `policy_objective`, in that order.
    """

    restarts_with = ("algorithm.kl_coef", "algorithm.kl_target")  # an adapted coefficient gives way to these

    def __init__(self, config: Config) -> None:
        self._config = algorithm = config.algorithm
        self._estimator = load_plugin(algorithm.estimator, "algorithm.estimator", ESTIMATORS)
        self._loss = load_plugin(algorithm.loss, "algorithm.loss", losses.LOSSES)
        self.needs_groups: bool = getattr(self._estimator, "needs_groups", True)
        self.needs_critic: bool = getattr(self._estimator, "needs_critic", False)
        self.needs_reference = algorithm.kl_coef > 0 and config.train.steps > 0
        self._kl_coef = algorithm.kl_coef
        self._estimated: WeakKeyDictionary[Experience, Tensor] = WeakKeyDictionary()
        self._teacher_coef = config.teacher.coef if config.teacher.is_on else 0
        is_constant = algorithm.aggregation == "constant"
        self._denominator = config.rollout.max_new_tokens if is_constant else algorithm.aggregation
        self._may_skip = (
            config.train.skip_zero_advantage
            and algorithm.estimator in CENTRED
            and algorithm.loss in losses.LOSSES
            and not (algorithm.kl_coef or algorithm.entropy_coef or self._teacher_coef)
        )
        if (
            self.needs_groups
            and config.rollout.group_size < 2
            and config.train.steps
            and not config.rollout.replay
        ):
            raise UserError(
                f"{algorithm.estimator} compares the episodes of a prompt, "
                "so rollout.group_size must be 2 or more"
            )

    def state_dict(self) -> dict[str, float]:
        return {"kl_coef": self._kl_coef}

    def load_state_dict(self, state: dict[str, float]) -> None:
        self._kl_coef = state["kl_coef"]

    def skippable(self, index: SampleIndex) -> np.ndarray:
        """[episodes] Those whose loss and gradient the metadata shows to be 0.

        One of the freshest always remains, on which the logprob gap and the entropy are measured.
        """
        if not self._may_skip:
            return np.zeros(len(index.returns), bool)
        centred = torch_ops.group_advantages(
            torch.tensor(index.returns), torch.tensor(index.group_offsets), None
        )
        idle = (centred == 0).numpy()
        if idle[index.freshest].all():
            idle[index.freshest[0]] = False
        return idle

    def observe(
        self, batch: Batch, actor: SamplingPolicy, reference: Reference | None, values: Tensor | None = None
    ) -> Experience:
        """Gathers what the estimator needs: rewards, the critic's `values`, and logprobs for the KL term.

        It runs only the forward passes that this algorithm uses.
        """
        if self.needs_critic and values is None:
            raise UserError(f"{self._config.estimator} needs a critic: use the ppo or stepwise recipe")
        if self.needs_reference and reference in (None, actor):
            raise self._lacks_reference()
        experience = Experience(batch, batch.rewards, values)
        if reference is not None:
            experience = replace(experience, reference_logprobs=reference.logprobs(batch))
            if self._config.kl_in == "reward":
                experience = self._penalise(replace(experience, old_logprobs=actor.old_logprobs(batch)))
        return self._taught(experience, actor) if self._teacher_coef else experience

    def advantages(self, experience: Experience) -> Tensor:
        """[trained] Each token's advantage, from `algorithm.estimator` and any teacher's term."""
        advantages = self._estimator(experience, self._config)
        if not isinstance(advantages, Tensor) or advantages.shape != experience.rewards.shape:
            raise UserError("algorithm.estimator must return a tensor with one advantage for each token")
        advantages = advantages.to(experience.rewards)
        if experience.batch.skipped.any():
            self._estimated[experience] = advantages.clone()  # as the loop may change them in place
        if experience.teacher_logprobs is None or experience.old_logprobs is None:
            return advantages
        return advantages + self._teacher_coef * (experience.teacher_logprobs - experience.old_logprobs)

    def policy_objective(self, experience: Experience, advantages: Tensor) -> Objective:
        """The objective for `actor.learn`: `algorithm.loss`, with its KL and entropy terms."""
        config = self._config
        if config.importance == "auto":  # a loop makes its algorithm before the run resolves this
            batch = experience.batch
            may_differ = batch.rollout.may_be_off_policy or WEIGHT_VERSIONS.name in batch.columns
            config = replace(
                config, importance="truncate" if may_differ and not self._has_own_weight else "none"
            )
        if self.needs_reference and experience.reference_logprobs is None:
            raise self._lacks_reference()
        terms: list[Term] = [losses.PolicyTerm(self._loss, config)]
        columns = {losses.ADVANTAGES: advantages}
        if experience.old_logprobs is not None:
            columns[OLD_LOGPROBS] = experience.old_logprobs
        if experience.reference_logprobs is not None and config.kl_in == "loss":
            terms.append(losses.KLTerm(config.kl_coef, config.kl_estimator or "k3"))
            columns[losses.REFERENCE_LOGPROBS] = experience.reference_logprobs
        if config.entropy_coef:
            terms.append(losses.EntropyTerm(config.entropy_coef))
        return Objective(
            terms,
            columns,
            self._denominator,
            whole_turns=self._loss not in losses.TOKENWISE,
            skippable=self._still_skippable(experience, advantages),
            metrics=experience.metrics,
        )

    def value_objective(self, experience: Experience, clip: float) -> Objective:
        """The objective for `critic.learn`: the clipped squared error from the lambda-returns."""
        old, targets = experience.values, self.value_targets(experience)
        assert old is not None
        spread, unexplained = experience.variance(targets), experience.variance(targets - old)
        metrics = {
            "critic/explained_variance": 1 - unexplained / spread if spread > 1e-12 else 0,
            "critic/value": experience.mean(old),
        }
        columns = {losses.OLD_VALUES: old, losses.VALUE_TARGETS: targets}
        return Objective([losses.ValueTerm(clip)], columns, self._denominator, metrics=metrics)

    def value_targets(self, experience: Experience) -> Tensor:
        """[trained] The lambda-returns."""
        values = experience.values
        if values is None:
            raise UserError("the critic learns from its own values: pass critic.values(batch) to observe")
        return values + experience.discount(self._config.gamma, self._config.lam, values)

    @cached_property
    def _has_own_weight(self) -> bool:
        return carries_own_weight(self._config)

    def _taught(self, experience: Experience, actor: SamplingPolicy) -> Experience:
        old, scores = actor.old_logprobs(experience.batch), actor.teacher_logprobs(experience.batch)
        metrics = {**experience.metrics, "teacher/kl": experience.mean(old - scores)}
        return replace(experience, old_logprobs=old, teacher_logprobs=scores, metrics=metrics)

    def _lacks_reference(self) -> UserError:
        return UserError(
            f"algorithm.kl_coef={self._config.kl_coef:g} needs a reference model: make a megarl.Policy, "
            "and pass it to open_rollouts and to observe"
        )

    def _still_skippable(self, experience: Experience, advantages: Tensor) -> np.ndarray | None:
        """`skippable` holds only for the stored rewards and the estimator's own advantages."""
        index = experience.batch.index
        if not experience.batch.skipped.any():
            return None
        same_rewards = np.allclose(experience.returns.cpu(), index.returns, rtol=ROUNDING, atol=0)
        own = self._estimated[experience] if experience in self._estimated else self.advantages(experience)
        same_advantages = torch.equal(advantages, own)
        return self.skippable(index) if same_rewards and same_advantages else None

    def _penalise(self, experience: Experience) -> Experience:
        config, old, reference = self._config, experience.old_logprobs, experience.reference_logprobs
        assert old is not None and reference is not None
        kl = losses.estimate_kl(old, reference, config.kl_estimator or "k1").kl
        mean_kl = experience.mean(kl)
        metrics = {"reward/kl": mean_kl, "reward/kl_coef": self._kl_coef}
        penalised = replace(experience, rewards=experience.rewards - self._kl_coef * kl, metrics=metrics)
        # The controller of Ziegler et al., Fine-Tuning Language Models, 2019.
        if config.kl_target and np.isfinite(mean_kl):
            error = min(max(mean_kl / config.kl_target - 1, -0.2), 0.2)
            episodes = len(experience.batch.index.returns)
            self._kl_coef *= 1 + error * min(episodes / config.kl_horizon, 1)
        return penalised
