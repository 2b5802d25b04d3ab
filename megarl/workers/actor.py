"""The actor: the policy model that is trained."""

import operator
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from megarl.batching.batch import Batch, MicroBatch, Update
from megarl.batching.prefix_trees import PrefixTrees
from megarl.columns import ROLLOUT_LOGPROBS, TEACHER_LOGPROBS, TEACHER_TOP, WEIGHT_VERSIONS
from megarl.config.model import ModelConfig
from megarl.config.train import TrainConfig
from megarl.distributed.ranks import Mesh
from megarl.errors import UserError
from megarl.kernels.head import ChunkLoss
from megarl.models.architecture import Architecture
from megarl.models.flops import peak_flops, training_flops
from megarl.models.pretrained import Pretrained
from megarl.objective import OLD_LOGPROBS, Objective, Unit
from megarl.samples import Rollout, SampleIndex
from megarl.teachers.source import TeacherScores
from megarl.workers.loss import BatchLoss
from megarl.workers.policy import Policy
from megarl.workers.teacher import Teacher
from megarl.workers.trainee import Trainee


@dataclass
class _OldPolicy:
    logprobs: Tensor  # [trained]
    revision: int  # of the weights that computed them
    is_complete: bool  # false until the first update has filled in its own tokens


class Actor(Trainee, Policy):
    """The policy that is trained. All ranks call its methods together."""

    _role = "actor"

    def __init__(self, source: Pretrained, model: ModelConfig, config: TrainConfig, mesh: Mesh) -> None:
        super().__init__(source, model, config, mesh)
        self.teacher = None  # the frozen model in `teacher.path`
        if source.teacher and config.steps:
            self.teacher = Teacher(source.teacher, model, mesh, source.stop_ids)
        # Both live as long as the recipe holds the rollout. The inner key is the bytes of `Batch.skipped`.
        self._old_policies: WeakKeyDictionary[SampleIndex, dict[bytes, _OldPolicy]] = WeakKeyDictionary()
        self._gaps: WeakKeyDictionary[SampleIndex, float] = WeakKeyDictionary()

    def old_logprobs(self, batch: Batch) -> Tensor:
        """[trained] The sampled tokens' logprobs from before the actor's first update on these samples."""
        return self._old_policy(batch, first_update=0).logprobs

    def teacher_scores(self, batch: Batch, top_k: int) -> TeacherScores:
        """The local teacher's scores, or those that a remote one gave during the rollout."""
        if self.teacher:
            return self.teacher.scores(batch, top_k)
        return TeacherScores(
            *(batch.columns[name] for name in (TEACHER_LOGPROBS.name, *(TEACHER_TOP if top_k else ())))
        )

    def teacher_logprobs(self, batch: Batch) -> Tensor:
        """[trained] The teacher's logprobs of the sampled tokens."""
        return self.teacher_scores(batch, top_k=0).logprobs

    def learn(self, batch: Batch, objective: Objective) -> dict[str, float]:
        """Takes the batch's optimizer steps on an objective whose terms take `Tokens`. Returns metrics."""
        objective.check(batch)
        # The first update runs on the old weights and yields its own old logprobs. Later ones need a pass.
        old = self._old_policy(batch, first_update=1) if ROLLOUT_LOGPROBS.name in batch.columns else None
        loss = BatchLoss(batch, objective, self._sum_over_cp, {OLD_LOGPROBS: old.logprobs} if old else {})
        if old and old.revision == self.revision:
            loss.on_logprobs = old.logprobs.__setitem__
        started, metrics = time.perf_counter(), {}

        def measure_gap() -> None:  # before the step, so that a large gap stops with the weights intact
            loss.on_logprobs = None
            metrics.update(self._measure_gap(batch, old, objective) if old else {})

        metrics.update(self._take_steps(loss, measure_gap))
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
        return _gap(batch, self.logprobs_with(batch, change), None) or 0.0

    def logprobs_with(self, batch: Batch, change: Callable[[PrefixTrees], PrefixTrees]) -> Tensor:
        """[trained] The logprobs on a batch whose prefix trees are changed. They count towards no metric."""
        micro_batches = [micro for update in batch.updates for micro in update.micro_batches]
        changed = Update(
            tuple(replace(micro, trees=change(micro.trees)) for micro in micro_batches), range(0)
        )
        restore_counts = self._snapshot_counts()
        logprobs = self.logprobs(batch, [changed])
        restore_counts()
        return logprobs

    def _outputs(self, batch: Batch, micro: MicroBatch, output: Tensor, ids: Tensor | None) -> Tensor:
        return self._head(batch).scores(output, micro.labels, micro.support, ids).T

    def _measure_gap(self, batch: Batch, old: _OldPolicy, objective: Objective) -> dict[str, float]:
        """Completes the old logprobs after the first pass, and compares them with the engine's."""
        if not (old.is_complete or objective.unit > Unit.TOKEN):  # each CP rank has filled in only its tokens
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

    def _differentiable(
        self, batch: Batch, micro: MicroBatch, output: Tensor, loss: ChunkLoss, ids: Tensor | None
    ) -> Tensor:
        """Backpropagates `loss` through the head at once, so that the logits need not be kept."""
        weight = self.stages[-1].output_weight
        d_weight = weight.main_grad if weight.requires_grad else None
        d_hidden = self._head(batch).backpropagate(output, micro.labels, loss, d_weight, micro.support, ids)
        surrogate = (output * d_hidden).sum()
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
