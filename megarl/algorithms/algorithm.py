"""Computes a batch's advantages and objectives, as the configuration's `algorithm` section says."""

from dataclasses import replace
from functools import cached_property, partial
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
from megarl.columns import TEACHER_TOP, WEIGHT_VERSIONS
from megarl.config import Config
from megarl.errors import UserError
from megarl.kernels import torch_ops
from megarl.objective import OLD_LOGPROBS, Objective, Term
from megarl.plugins import load_plugin
from megarl.samples import ROUNDING, SampleIndex
from megarl.teachers.source import TeacherScores


class Reference(Protocol):
    """The frozen model that the KL term compares the actor with."""

    def logprobs(self, batch: Batch) -> Tensor: ...


class SamplingPolicy(Protocol):
    """The model whose weights sampled the batch: the actor."""

    def old_logprobs(self, batch: Batch) -> Tensor: ...

    def teacher_scores(self, batch: Batch, top_k: int) -> TeacherScores: ...


class Algorithm:
    """Turns a batch's rewards into advantages, and those into objectives, as the `algorithm` section says.

    In a step, all ranks call `observe`, `advantages` and `policy_objective`, in that order.
    """

    restarts_with = ("algorithm.kl_coef", "algorithm.kl_target")  # changing one resets the adapted KL

    def __init__(self, config: Config) -> None:
        self._config = algorithm = config.algorithm
        self._estimator = load_plugin(algorithm.estimator, "algorithm.estimator", ESTIMATORS)
        self._loss = load_plugin(algorithm.loss, "algorithm.loss", losses.LOSSES)
        self.needs_groups: bool = getattr(self._estimator, "needs_groups", True)
        self.needs_critic: bool = getattr(self._estimator, "needs_critic", False)
        self.needs_whole_groups: bool = getattr(self._loss, "whole_groups", False)
        self.needs_groups |= self.needs_whole_groups
        self.needs_reference = algorithm.kl_coef > 0 and config.train.steps > 0
        self._kl_coef = algorithm.kl_coef
        self._advantages: WeakKeyDictionary[Experience, Tensor] = WeakKeyDictionary()
        self._teacher_coef = config.teacher.coef if config.teacher.is_on else 0
        self._teacher_top_k, self._reward_weights = config.teacher.top_k, config.reward.weights_by_name
        is_constant = algorithm.aggregation == "constant"
        self._denominator = config.rollout.max_new_tokens if is_constant else algorithm.aggregation
        self._may_skip = (
            config.train.skip_zero_advantage
            and algorithm.estimator in CENTRED
            and algorithm.loss in losses.LOSSES
            and not (algorithm.kl_coef or algorithm.entropy_coef or self._teacher_coef)
        )
        if algorithm.loss in ("dppo", "centered") and algorithm.importance in ("truncate", "mask"):
            raise UserError(
                f"the loss {algorithm.loss} has its own importance weight; leave algorithm.importance unset"
            )
        if algorithm.estimator == "gdpo" and algorithm.kl_in == "reward" and algorithm.kl_coef:
            raise UserError("gdpo would normalise the KL penalty's size away; set algorithm.kl_in=loss")
        samples_groups = config.train.steps and not config.rollout.replay
        if self.needs_groups and samples_groups and config.rollout.group_size < 2:
            raise UserError(
                f"{algorithm.estimator} compares the episodes of a prompt, "
                "so rollout.group_size must be 2 or more"
            )

    def state_dict(self) -> dict[str, float]:
        return {"kl_coef": self._kl_coef}

    def load_state_dict(self, state: dict[str, float]) -> None:
        self._kl_coef = state["kl_coef"]

    def skippable(self, index: SampleIndex) -> np.ndarray:
        """[episodes] True for each episode whose metadata shows that its loss and gradient are 0.

        One episode of the newest version is never skipped, so that the logprob gap and the entropy can be
        measured.
        """
        if not self._may_skip:
            return np.zeros(len(index.returns), bool)
        returns, offsets = torch.tensor(index.returns), torch.tensor(index.group_offsets)
        is_zero = (torch_ops.group_advantages(returns, offsets, None) == 0).numpy()
        if is_zero[index.freshest].all():
            is_zero[index.freshest[0]] = False
        return is_zero

    def observe(
        self, batch: Batch, actor: SamplingPolicy, reference: Reference | None, values: Tensor | None = None
    ) -> Experience:
        """Gathers what the estimator needs: rewards, the critic's `values`, and logprobs for the KL term.

        It runs only the forward passes that this algorithm uses.
        """
        if self.needs_critic and values is None:
            raise UserError(f"{self._config.estimator} needs a critic: use the ppo or stepwise recipe")
        if self.needs_reference and reference in (None, actor):
            raise self._missing_reference_error()
        experience = Experience(batch, batch.rewards, values, reward_weights=self._reward_weights)
        if reference is not None:
            logprobs = reference.logprobs(batch)
            experience = replace(experience, reference_logprobs=logprobs)
            if self._config.kl_in == "reward":
                experience = self._with_kl_penalty(experience, actor.old_logprobs(batch), logprobs)
        if self._teacher_coef:
            old, teacher = actor.old_logprobs(batch), actor.teacher_scores(batch, self._teacher_top_k)
            metrics = {**experience.metrics, "teacher/kl": experience.mean(old - teacher.logprobs)}
            experience = replace(
                experience, old_logprobs=old, teacher_logprobs=teacher.logprobs, metrics=metrics
            )
            if teacher.top_tokens is not None and teacher.top_logprobs is not None:
                experience = replace(experience, teacher_top=(teacher.top_tokens, teacher.top_logprobs))
        return experience

    def advantages(self, experience: Experience) -> Tensor:
        """[trained] Each token's advantage, from `algorithm.estimator` and any teacher's term."""
        advantages = self._estimator(experience, self._config)
        if not isinstance(advantages, Tensor) or advantages.shape != experience.rewards.shape:
            raise UserError("algorithm.estimator must return a tensor with one advantage for each token")
        advantages = advantages.to(experience.rewards)
        if experience.batch.skipped.any():
            self._advantages[experience] = advantages.clone()  # the recipe may change them in place
        if experience.teacher_logprobs is None or experience.old_logprobs is None:
            return advantages
        difference = experience.teacher_logprobs - experience.old_logprobs
        if top := experience.teacher_top:  # `teacher_term` covers these tokens
            difference = difference.masked_fill((top[0] == experience.batch.labels[:, None]).any(1), 0)
        return advantages + self._teacher_coef * difference

    def policy_objective(self, experience: Experience, advantages: Tensor) -> Objective:
        """The objective for `actor.learn`: `algorithm.loss`, with its KL and entropy terms."""
        config = self._config
        if config.importance == "auto":  # a recipe builds its algorithm before the run resolves `auto`
            batch = experience.batch
            may_differ = batch.rollout.may_be_off_policy or WEIGHT_VERSIONS.name in batch.columns
            needs_weight = may_differ and not self._loss_has_importance_weight
            config = replace(config, importance="truncate" if needs_weight else "none")
        if self.needs_reference and experience.reference_logprobs is None:
            raise self._missing_reference_error()
        terms: list[Term] = [partial(losses.policy_term, self._loss, config)]
        columns = {losses.ADVANTAGES: advantages}
        if experience.old_logprobs is not None:
            columns[OLD_LOGPROBS] = experience.old_logprobs
        if experience.reference_logprobs is not None and config.kl_in == "loss":
            terms.append(partial(losses.kl_term, config))
            columns[losses.REFERENCE_LOGPROBS] = experience.reference_logprobs
        if config.entropy_coef:
            terms.append(lambda tokens: -config.entropy_coef * tokens.entropy)
        logprobs_at = list(getattr(self._loss, "logprobs_at", ()))
        if experience.teacher_top:
            terms.append(partial(losses.teacher_term, self._teacher_coef))
            columns |= dict(zip(TEACHER_TOP, experience.teacher_top, strict=True))
            logprobs_at.append(TEACHER_TOP[0])
        return Objective(
            terms,
            columns,
            self._denominator,
            whole_turns=self._loss not in losses.TOKENWISE,
            skippable=self._still_skippable(experience, advantages),
            metrics=experience.metrics,
            whole_episodes=getattr(self._loss, "whole_episodes", False),
            whole_groups=self.needs_whole_groups,
            logprobs_at=logprobs_at,
        )

    def value_objective(self, experience: Experience, clip: float) -> Objective:
        """The objective for `Critic.learn`: the clipped squared error from the lambda-returns."""
        old, targets = experience.values, self.value_targets(experience)
        assert old is not None
        variance, unexplained = experience.variance(targets), experience.variance(targets - old)
        metrics = {
            "critic/explained_variance": 1 - unexplained / variance if variance > 1e-12 else 0,
            "critic/value": experience.mean(old),
        }
        columns = {losses.OLD_VALUES: old, losses.VALUE_TARGETS: targets}
        return Objective([partial(losses.value_term, clip)], columns, self._denominator, metrics=metrics)

    def value_targets(self, experience: Experience) -> Tensor:
        """[trained] The lambda-returns, which the critic learns to predict."""
        values = experience.values
        if values is None:
            raise UserError("the critic learns from its own values: pass critic.values(batch) to observe")
        return values + experience.discount(self._config.gamma, self._config.lam, values)

    @cached_property
    def _loss_has_importance_weight(self) -> bool:
        return carries_own_weight(self._config)

    def _missing_reference_error(self) -> UserError:
        return UserError(
            f"algorithm.kl_coef={self._config.kl_coef:g} needs a reference model: make a megarl.Policy, "
            "and pass it to open_rollouts and to observe"
        )

    def _still_skippable(self, experience: Experience, advantages: Tensor) -> np.ndarray | None:
        """The result of `skippable`, or None if the rewards or the advantages have been changed since."""
        index = experience.batch.index
        if not experience.batch.skipped.any():
            return None
        same_rewards = np.allclose(experience.returns.cpu(), index.returns, rtol=ROUNDING, atol=0)
        if (estimated := self._advantages.get(experience)) is None:
            estimated = self.advantages(experience)
        same_advantages = torch.equal(advantages, estimated)
        return self.skippable(index) if same_rewards and same_advantages else None

    def _with_kl_penalty(self, experience: Experience, old: Tensor, reference: Tensor) -> Experience:
        config = self._config
        kl = losses.estimate_kl(old, reference, config.kl_estimator or "k1").kl
        mean_kl = experience.mean(kl)
        metrics = {"reward/kl": mean_kl, "reward/kl_coef": self._kl_coef}
        rewards = experience.rewards - self._kl_coef * kl
        # The adaptive KL controller of Ziegler et al., Fine-Tuning Language Models, 2019.
        if config.kl_target and np.isfinite(mean_kl):
            error = min(max(mean_kl / config.kl_target - 1, -0.2), 0.2)
            episodes = len(experience.batch.index.returns)
            self._kl_coef *= 1 + error * min(episodes / config.kl_horizon, 1)
        return replace(experience, rewards=rewards, old_logprobs=old, metrics=metrics)
