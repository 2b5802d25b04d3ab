"""The policy that is trained."""

import logging
import time
from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from megarl.algorithms.algorithm import Algorithm
from megarl.algorithms.experience import Experience
from megarl.algorithms.losses import PolicyTokens, TokenLosses
from megarl.batching.batch import Batch, MicroBatch, build_batch
from megarl.batching.flex import FlexForestAttention
from megarl.batching.plan import Limits
from megarl.batching.selfcheck import check_attention
from megarl.errors import UserError
from megarl.failures import failure_of
from megarl.kernels.head import ChunkLoss, OutputHead
from megarl.resharding.transfer import ShardedWeights
from megarl.rollout.store import Rollout
from megarl.workers.learner import Learner, Tally
from megarl.workers.policy import Policy
from megarl.workers.throughput import throughput

logger = logging.getLogger(__name__)

SlotLoss = Callable[[Tensor | slice, Tensor, Tensor], TokenLosses]


class Actor(Learner, Policy):
    _advised = False

    def weights(self, bucket_mb: float) -> ShardedWeights:
        """A live view: it streams whatever the weights are at the time."""
        return ShardedWeights(self.placement, self.parameters, self.mesh, int(bucket_mb * 2**20))

    def prepare(self, rollout: Rollout, algorithm: Algorithm) -> Batch:
        """Plans the rollout's optimizer steps and micro-batches, and packs this rank's."""
        layout, config = self.mesh.layout, self._config
        limits = Limits(
            dp=layout.dp,
            micro_batch_tokens=config.micro_batch_tokens,
            prompts_per_update=config.prompts_per_update,
            share_prefixes=config.share_prefixes and self._can_share,
            multiple=layout.pp if layout.vpp > 1 else 1,
            attention_parity=6 * self.source.architecture.hidden,
        )
        if (
            limits.share_prefixes
            and not self._advised
            and (prefix := rollout.index.shared.max()) > 0.75 * limits.micro_batch_tokens
        ):
            self._advised = True
            self._warn(
                f"a shared prefix of {prefix} tokens is computed many times; raise train.micro_batch_tokens"
            )
        skipped = algorithm.skippable(rollout.index)
        return build_batch(rollout.index, rollout.read, rollout.temperature, limits, self.mesh, skipped)

    @cached_property
    def _can_share(self) -> bool:
        problem = self.mesh.first(self._sharing_problem())
        if problem:
            self._warn(f"prefixes are not shared, which is slower but gives the same update: {problem}")
        return problem is None

    def _warn(self, message: str) -> None:
        if self.mesh.rank == 0:
            logger.warning(message)

    def _sharing_problem(self) -> str | None:
        model, layout, device = self.source.architecture, self.mesh.layout, self.mesh.device
        if device.type == "cpu":
            return None
        if layout.cp > 1:
            return "on GPUs, context parallelism needs flat packs"
        shape, dtype = model.attention_shape(layout.tp), self.stages[0].config.params_dtype
        problem = failure_of(lambda: check_attention(FlexForestAttention, shape, dtype, device))
        return problem and f"FlexAttention failed its check ({problem})"

    def update(self, experience: Experience, advantages: Tensor, algorithm: Algorithm) -> dict[str, float]:
        """Takes the batch's optimizer steps on the algorithm's loss. Returns metrics."""
        batch, reference = experience.batch, experience.reference_logprobs
        if batch.skipped.any() and not algorithm.gave(advantages):
            raise UserError(
                "this loop changes the estimator's advantages, so set train.skip_zero_advantage=false"
            )
        # The first step sees the old policy itself, so only the others need a pass for old logprobs.
        old = (
            self.logprobs(batch, batch.updates[1:])
            if experience.old_logprobs is None
            else experience.old_logprobs
        )
        tally = Tally(algorithm.weights(batch))

        def objective(number: int, micro: MicroBatch, hidden: Tensor) -> Tensor:
            def loss(slots: Tensor | slice, logprobs: Tensor, entropy: Tensor) -> TokenLosses:
                if number == 0:
                    old[slots] = logprobs.detach()
                tokens = PolicyTokens(
                    logprobs=logprobs,
                    entropy=entropy,
                    old_logprobs=old[slots],
                    rollout_logprobs=batch.rollout_logprobs[slots],
                    reference_logprobs=None if reference is None else reference[slots],
                    advantages=advantages[slots],
                    turn=batch.turn[slots],
                )
                result, gap = algorithm.loss(tokens), (tokens.old_logprobs - tokens.rollout_logprobs).abs()
                return TokenLosses(result.loss, {**result.metrics, "entropy": entropy, "logprob_gap": gap})

            head = self._head(batch)
            if algorithm.loss.tokenwise or micro.span.start == micro.span.stop:
                slots = micro.slots
                return self._through(
                    head, micro, hidden, lambda c, *scores: tally.add(slots[c], loss(slots[c], *scores))
                )
            return self._through(head, micro, hidden, self._linearise(head, micro, hidden, loss, tally))

        started = time.perf_counter()
        metrics = self._learn(batch, tally, objective)
        seconds = time.perf_counter() - started
        return {
            "rollout/logprob_gap": metrics.pop("logprob_gap"),
            **throughput(batch, self.source.architecture, self._config.epochs / seconds),
            **{f"actor/{name}": value for name, value in metrics.items()},
            **algorithm.metrics,
        }

    def _linearise(
        self, head: OutputHead, micro: MicroBatch, hidden: Tensor, loss: SlotLoss, tally: Tally
    ) -> ChunkLoss:
        """For a loss that needs whole turns: scores all tokens first, at the price of a second projection."""
        own = micro.slots - micro.span.start
        scores = hidden.new_zeros(2, micro.span.stop - micro.span.start, dtype=torch.float32)
        scores[:, own] = head.scores(hidden, micro.labels)
        self._sum_over_cp(scores).requires_grad_()
        objective = tally.add(micro.span, loss(micro.span, *scores), copies=self.mesh.layout.cp)
        slopes = torch.autograd.grad(objective, scores)[0][:, own]
        return lambda chunk, logprobs, entropy: (
            slopes[0, chunk] * logprobs + slopes[1, chunk] * entropy
        ).sum()

    def _through(self, head: OutputHead, micro: MicroBatch, hidden: Tensor, loss: ChunkLoss) -> Tensor:
        """Takes the loss's gradient through the head, and returns a scalar that hands it on to `hidden`."""
        weight = self.stages[-1].output_weight
        objective = (hidden * head.backpropagate(hidden, micro.labels, loss, weight.main_grad)).sum()
        if self._config.overlap_grad_reduce:  # DDP starts reducing when autograd has visited every weight
            objective = objective + 0 * weight[0, 0]
        return objective
