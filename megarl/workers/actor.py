"""The actor: the policy model that is trained."""

import operator
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from megarl.batching.batch import Batch, MicroBatch, Update
from megarl.batching.prefix_trees import PrefixTrees
from megarl.columns import ROLLOUT_LOGPROBS, TEACHER_LOGPROBS, WEIGHT_VERSIONS
from megarl.config.model import ModelConfig
from megarl.config.train import TrainConfig
from megarl.distributed.ranks import Mesh
from megarl.errors import UserError
from megarl.kernels.head import ChunkLoss, OutputHead
from megarl.models.architecture import Architecture
from megarl.models.flops import peak_flops, training_flops
from megarl.models.pretrained import Pretrained
from megarl.models.routes import ROUTES
from megarl.objective import OLD_LOGPROBS, Objective, TokenLosses, Tokens
from megarl.resharding.transfer import ShardedWeights
from megarl.samples import Rollout, SampleIndex
from megarl.workers.learner import Learner, LossSums, Slots, columns_at
from megarl.workers.packing import BatchPacker
from megarl.workers.policy import Policy
from megarl.workers.replay import RouteReplay
from megarl.workers.teacher import Teacher

SlotLoss = Callable[[Slots, Tensor, Tensor], TokenLosses]
"""Takes the slots of some tokens, their logprobs and their entropies, and returns their losses."""


class PolicyAlgorithm(Protocol):
    """The part of `Algorithm` that `Actor.prepare` uses."""

    def skippable(self, index: SampleIndex) -> np.ndarray: ...


@dataclass
class _OldPolicy:
    logprobs: Tensor  # [trained]
    revision: int  # of the weights that computed them
    is_complete: bool  # false until the first update has filled in its own tokens


class Actor(Learner, Policy):
    """The policy that is trained. All ranks call its methods together."""

    _role = "actor"

    def __init__(self, source: Pretrained, model: ModelConfig, config: TrainConfig, mesh: Mesh) -> None:
        super().__init__(source, model, config, mesh)
        self.teacher = None  # the frozen model in `teacher.path`
        if source.teacher and config.steps:
            self.teacher = Teacher(source.teacher, model, mesh, source.stop_ids)
        if config.replay_routing:
            layers = [router.layer for stage in self.stages for router in stage.routers]
            self._routes = RouteReplay(source.architecture, layers, mesh)
        entries = {ROUTES: self._routes.layers if self._routes else ()}
        self.packer = BatchPacker(source, self.dtype, config, mesh, entries)
        # `train.micro_batch_tokens`, or less once a pass over one of its batches has run out of memory.
        self.budget = self.packer.budget
        # Both live as long as the recipe holds the rollout. The inner key is the bytes of `Batch.skipped`.
        self._old_policies: WeakKeyDictionary[SampleIndex, dict[bytes, _OldPolicy]] = WeakKeyDictionary()
        self._gaps: WeakKeyDictionary[SampleIndex, float] = WeakKeyDictionary()

    def weights(self, bucket_mb: float, dtype: torch.dtype | None = None) -> ShardedWeights:
        """A live view of the weights, for weight sync and export. Any adapter is merged in `dtype`."""
        merge = partial(self.adapter.merged, dtype=dtype) if self.adapter else None
        job, bucket_bytes = self.mesh.job, int(bucket_mb * 2**20)
        return ShardedWeights(self.placement, self.parameters, dtype or self.dtype, job, bucket_bytes, merge)

    def prepare(self, rollout: Rollout, algorithm: PolicyAlgorithm | None = None) -> Batch:
        """Plans the rollout's optimizer steps and micro-batches, and packs this rank's.

        With an `algorithm`, the episodes that cannot affect its policy objective are left out.
        """
        skipped = None if algorithm is None else algorithm.skippable(rollout.index)
        batch = self.packer.pack(rollout, skipped, self._config.prompts_per_update)
        if self._routes:
            self._routes.check(batch)
        return batch

    def old_logprobs(self, batch: Batch) -> Tensor:
        """[trained] The sampled tokens' logprobs from before the actor's first update on these samples."""
        return self._old_policy(batch, first_update=0).logprobs

    def teacher_logprobs(self, batch: Batch) -> Tensor:
        """[trained] The local teacher's logprobs, or those that a remote one gave during the rollout."""
        return self.teacher.logprobs(batch) if self.teacher else batch.columns[TEACHER_LOGPROBS.name]

    def learn(self, batch: Batch, objective: Objective) -> dict[str, float]:
        """Takes the batch's optimizer steps on an objective whose terms take `Tokens`. Returns metrics."""
        objective.check(batch)
        # The first update runs on the old weights and yields its own old logprobs. Later ones need a pass.
        old = self._old_policy(batch, first_update=1) if ROLLOUT_LOGPROBS.name in batch.columns else None
        columns = {**batch.columns, **({OLD_LOGPROBS: old.logprobs} if old else {}), **objective.columns}
        has_old_weights = old is not None and old.revision == self.revision
        sums = LossSums(objective.weights(batch))

        def loss(number: int, micro: MicroBatch, hidden: Tensor) -> Tensor:
            def token_losses(slots: Slots, logprobs: Tensor, entropy: Tensor) -> TokenLosses:
                if old and has_old_weights and number == 0:
                    old.logprobs[slots] = logprobs.detach()
                turn = batch.turn[slots] if objective.whole_turns else None
                result = objective.losses(Tokens(logprobs, entropy, columns_at(columns, slots), turn))
                return TokenLosses(result.loss, {**result.metrics, "entropy": entropy})

            def chunk_loss(chunk: slice, logprobs: Tensor, entropy: Tensor) -> Tensor:
                slots = micro.slots[chunk]
                return sums.add(slots, token_losses(slots, logprobs, entropy))

            head, has_tokens = self._head(batch), micro.span.start < micro.span.stop
            if objective.whole_turns and has_tokens:
                linear = self._linearise(head, micro, hidden, token_losses, sums)
                return self._backpropagate_head(head, micro, hidden, linear)
            return self._backpropagate_head(head, micro, hidden, chunk_loss)

        started, norms, metrics = time.perf_counter(), [], {}
        for number, update in enumerate(self._updates(batch)):
            self._compute_gradient(batch, update, partial(loss, number), sums)
            if old and number == 0:  # before the step, so that a large gap stops with the weights intact
                metrics = self._measure_gap(batch, old, objective)
            norms.append(self.optimizer.step())
        metrics |= self._metrics(batch, sums, norms)
        passes_per_second = self._config.epochs / (time.perf_counter() - started)
        extra = _throughput(batch, self.source.architecture, passes_per_second, bool(self.adapter))
        if old and self._routes and (mismatch := self._routes.take_mismatch(old.revision)) is not None:
            extra["rollout/routing_mismatch"] = mismatch
        if self.tower_work and batch.index.image_tokens.any():
            encoder = self.tower_work.encoder
            extra |= self.mesh.add_up({"speed/images_encoded": encoder.encoded})
            encoder.encoded = 0
        return {**extra, **metrics, **objective.metrics}

    def measured_gap(self, rollout: Rollout) -> float | None:
        """The logprob gap that `learn` measured on this rollout, if it had the engine's weights."""
        return self._gaps.get(rollout.index)

    def logprob_gap(self, rollout: Rollout) -> float:
        """The mean absolute difference between the engine's logprobs and those of the current weights."""
        batch = self.prepare(rollout)
        return _gap(batch, self.logprobs(batch), None) or 0.0

    def gap_with(self, batch: Batch, change: Callable[[PrefixTrees], PrefixTrees]) -> float:
        """The logprob gap on a batch whose prefix trees are changed. It counts towards no metric."""
        micro_batches = [micro for update in batch.updates for micro in update.micro_batches]
        changed = Update(
            tuple(replace(micro, trees=change(micro.trees)) for micro in micro_batches), range(0)
        )
        restore_counts = self._snapshot_counts()
        gap = _gap(batch, self.logprobs(batch, [changed]), None)
        restore_counts()
        return gap or 0.0

    def _trial_loss(self, batch: Batch, micro: MicroBatch, output: Tensor) -> Tensor:
        def loss(chunk: slice, logprobs: Tensor, entropy: Tensor) -> Tensor:
            return (logprobs + entropy).sum()

        return self._backpropagate_head(self._head(batch), micro, output, loss)

    def _measure_gap(self, batch: Batch, old: _OldPolicy, objective: Objective) -> dict[str, float]:
        """Completes the old logprobs after the first pass, and compares them with the engine's."""
        if not (old.is_complete or objective.whole_turns):  # each CP rank has filled in its own tokens only
            for micro in batch.updates[0].micro_batches:
                self._sum_over_cp(old.logprobs[micro.span])
        old.is_complete = True
        if (gap := _gap(batch, old.logprobs, _fresh_tokens(batch))) is None:
            return {}
        limit = batch.rollout.gap_limit
        if limit and limit.revision == old.revision:
            self._gaps[batch.index] = gap
            limit.enforce(gap)
        return {"rollout/logprob_gap": gap}

    def _old_policy(self, batch: Batch, first_update: int) -> _OldPolicy:
        """The cached old logprobs. A new entry leaves the updates before `first_update` for the caller."""
        cached, skipped = self._old_policies.setdefault(batch.index, {}), batch.skipped.tobytes()
        if skipped not in cached:
            if any(other.revision != self.revision for other in cached.values()):
                raise UserError(
                    "this batch skips other episodes than the batch that the actor has just trained on, so "
                    "its old logprobs are lost. Use one batch from actor.prepare(rollout) for both"
                )
            logprobs = self.logprobs(batch, batch.updates[first_update:])
            cached[skipped] = _OldPolicy(logprobs, self.revision, first_update == 0)
        return cached[skipped]

    def _linearise(
        self, head: OutputHead, micro: MicroBatch, hidden: Tensor, loss: SlotLoss, sums: LossSums
    ) -> ChunkLoss:
        """Turns a loss that needs whole turns into a linear per-token loss with the same gradient.

        It scores all tokens first, which costs a second output projection.
        """
        local = micro.slots - micro.span.start
        scores = hidden.new_zeros(2, micro.span.stop - micro.span.start, dtype=torch.float32)
        scores[:, local] = head.scores(hidden, micro.labels, micro.support)
        self._sum_over_cp(scores).requires_grad_()
        total = sums.add(micro.span, loss(micro.span, *scores), copies=self.mesh.layout.cp)
        logprob_slopes, entropy_slopes = torch.autograd.grad(total, scores)[0][:, local]

        def linear(chunk: slice, logprobs: Tensor, entropy: Tensor) -> Tensor:
            return (logprob_slopes[chunk] * logprobs + entropy_slopes[chunk] * entropy).sum()

        return linear

    def _backpropagate_head(
        self, head: OutputHead, micro: MicroBatch, hidden: Tensor, loss: ChunkLoss
    ) -> Tensor:
        """Backpropagates `loss` through the head. Returns a scalar with the same gradient for `hidden`."""
        weight = self.stages[-1].output_weight
        d_weight = weight.main_grad if weight.requires_grad else None
        d_hidden = head.backpropagate(hidden, micro.labels, loss, d_weight, micro.support)
        surrogate = (hidden * d_hidden).sum()
        if self._config.overlap_grad_reduce:  # DDP starts reducing when autograd has visited every weight
            surrogate = surrogate + 0 * weight[0, 0]
        return surrogate


def _fresh_tokens(batch: Batch) -> Tensor | None:
    """[trained] True where the engine sampled with the old policy's weights. None means all tokens."""
    versions, fresh = batch.columns.get(WEIGHT_VERSIONS.name), batch.rollout.fresh_version
    if versions is None:
        return None
    return torch.zeros_like(versions, dtype=torch.bool) if fresh is None else versions == fresh


def _gap(batch: Batch, logprobs: Tensor, is_measured: Tensor | None) -> float | None:
    """The mean logprob gap over all ranks' `is_measured` tokens (None means all), or None without any."""
    gaps = (logprobs - batch.rollout_logprobs).abs()
    gaps = gaps if is_measured is None else gaps[is_measured]
    total, count = batch.reduce(np.array([float(gaps.double().sum()), len(gaps)]), operator.add)
    return float(total / count) if count else None


def _throughput(
    batch: Batch, model: Architecture, passes_per_second: float, is_frozen: bool
) -> dict[str, float]:
    """Returns the `tokens/` and `speed/` metrics. All ranks call this together."""
    all_trees = [micro.trees for update in batch.updates for micro in update.micro_batches]
    local = np.array([sum(trees.size for trees in all_trees), sum(trees.pairs for trees in all_trees)])
    computed, pairs = batch.reduce(local, np.add).tolist()
    total, device = int(batch.index.length.sum()), batch.mesh.device
    flops_per_pass = training_flops(model, computed, pairs, batch.trained, is_frozen)
    flops = flops_per_pass * passes_per_second / batch.mesh.size
    metrics = {
        "tokens/total": total,
        "tokens/computed": computed,
        "speed/train_tokens_per_second": total * passes_per_second,
        "speed/tflops_per_rank": flops / 1e12,
    }
    if device.type == "cuda" and (peak := peak_flops(torch.cuda.get_device_name(device))):
        metrics["speed/mfu"] = flops / peak
    return metrics
