"""The base class of the model that a run trains and exports: the actor, or a reward model."""

from functools import partial
from typing import Protocol

import numpy as np
import torch

from megarl.batching.batch import Batch
from megarl.config.model import ModelConfig
from megarl.config.train import TrainConfig
from megarl.distributed.ranks import Mesh
from megarl.models.pretrained import Pretrained
from megarl.models.routes import ROUTES
from megarl.objective import Objective
from megarl.resharding.transfer import ShardedWeights
from megarl.samples import Rollout, SampleIndex
from megarl.workers.learner import Learner
from megarl.workers.loss import BatchLoss
from megarl.workers.packing import BatchPacker
from megarl.workers.replay import RouteReplay
from megarl.workers.retry import Pass


class PolicyAlgorithm(Protocol):
    """The part of `Algorithm` that `prepare` uses."""

    def skippable(self, index: SampleIndex) -> np.ndarray: ...


class Trainee(Learner):
    """A learner that packs its own batches, and whose weights are exported."""

    def __init__(self, source: Pretrained, model: ModelConfig, config: TrainConfig, mesh: Mesh) -> None:
        super().__init__(source, model, config, mesh)
        if config.replay_routing:
            layers = [router.layer for stage in self.stages for router in stage.routers]
            self._routes = RouteReplay(source.architecture, layers, mesh)
        entries = {ROUTES: self._routes.layers if self._routes else ()}
        self.packer = BatchPacker(source, self.dtype, config, mesh, entries)
        # `train.micro_batch_tokens`, or less once a pass over one of its batches has run out of memory.
        self.budget = self.packer.budget

    def weights(self, bucket_mb: float, dtype: torch.dtype | None = None) -> ShardedWeights:
        """A live view of the weights, for weight sync and export. Any adapter is merged in `dtype`."""
        merge = partial(self.adapter.merged, dtype=dtype) if self.adapter else None
        job, bucket_bytes = self.mesh.job, int(bucket_mb * 2**20)
        return ShardedWeights(self.placement, self.parameters, dtype or self.dtype, job, bucket_bytes, merge)

    def prepare(
        self, rollout: Rollout, algorithm: PolicyAlgorithm | None = None, whole_groups: bool = False
    ) -> Batch:
        """Plans the rollout's optimizer steps and micro-batches, and packs this rank's.

        With an `algorithm`, the episodes that cannot affect its policy objective are left out.
        `whole_groups` keeps each group on one rank, for a loss that compares episodes. Pairs always are.
        """
        skipped = None if algorithm is None else algorithm.skippable(rollout.index)
        whole_groups |= getattr(algorithm, "needs_whole_groups", False)
        batch = self.packer.pack(rollout, skipped, self._config.prompts_per_update, whole_groups)
        if self._routes:
            self._routes.check(batch)
        return batch

    def measure(self, batch: Batch, objective: Objective) -> dict[str, float]:
        """The objective's `loss` and metrics, without learning."""
        loss = BatchLoss(batch, objective, self._sum_over_cp)
        self.mesh.claim_device()
        for update in batch.updates:
            loss.begin_update(update.samples, checks_unit=False)
            if self.tower_work:
                self.tower_work.encode(batch, update.micro_batches, self.revision)
            work = Pass(
                f"the {self._role}'s scoring pass",
                self,
                batch,
                partial(self._settle, loss),
                self._snapshot_counts(),
            )
            work.run_within_memory(update.micro_batches)
        return self._means(loss, epochs=1)
