"""The policy that is trained."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial

from torch import Tensor

from megarl.algorithms.losses import Loss, PolicyTokens
from megarl.batching.batch import Batch, MicroBatch, build_batch
from megarl.batching.forest import Partition
from megarl.batching.plan import Limits
from megarl.config import ModelConfig, TrainConfig
from megarl.distributed import Mesh
from megarl.models.pretrained import Pretrained
from megarl.resharding.transfer import ShardedWeights
from megarl.rollout.store import Rollout
from megarl.workers.optimizer import Optimizer
from megarl.workers.policy import Policy


@dataclass
class _Job:
    """What the optimizer steps on one rollout share. Tensors are [trained]."""

    batch: Batch
    loss: Loss
    advantages: Tensor
    reference_logprobs: Tensor | None
    old_logprobs: Tensor
    totals: dict[str, Tensor | int] = field(default_factory=lambda: defaultdict(int))  # summed over tokens


class Actor(Policy):
    def __init__(self, source: Pretrained, model: ModelConfig, config: TrainConfig, mesh: Mesh) -> None:
        super().__init__(source, model, mesh, recompute=config.recompute)
        self._config = config
        self.optimizer = Optimizer(self.stages, config)
        self._modules = self.optimizer.modules

    def weights(self, bucket_mb: float) -> ShardedWeights:
        """A live view: it streams whatever the weights are at the time."""
        return ShardedWeights(self.placement, self.parameters, self.mesh, int(bucket_mb * 2**20))

    def prepare(self, rollout: Rollout) -> Batch:
        """Plans the rollout's optimizer steps and micro-batches, and packs this rank's."""
        layout, at, config = self.mesh.layout, self.mesh.at, self._config
        limits = Limits(
            dp=layout.dp,
            micro_batch_tokens=config.micro_batch_tokens,
            prompts_per_update=config.prompts_per_update,
            # The fused attention kernels of GPUs take no forest, and are worth more than sharing.
            share_prefixes=config.share_prefixes and self.mesh.device.type == "cpu",
            multiple=layout.pp if layout.vpp > 1 else 1,
            attention_parity=6 * self.source.architecture.hidden,
        )
        partition = Partition(layout.cp, at.cp, layout.tp if layout.sequence else 1)
        return build_batch(
            rollout.index, rollout.read, rollout.temperature, limits, at.dp, partition, self.mesh.device
        )

    def update(
        self, batch: Batch, advantages: Tensor, loss: Loss, reference_logprobs: Tensor | None = None
    ) -> dict[str, float]:
        """Takes the batch's optimizer steps, each on the mean loss of its trained tokens. Returns metrics."""
        # The first step sees the old policy itself, so only the others need a pass for old logprobs.
        job = _Job(batch, loss, advantages, reference_logprobs, self.logprobs(batch, batch.updates[1:]))
        norms = []
        for number, update in enumerate(batch.updates * self._config.epochs):
            self.optimizer.zero_gradients()
            self._run(
                update.micro_batches,
                partial(self._objective, job, update.trained, number == 0),
                backward=True,
            )
            norms.append(self.optimizer.step())
        return {**self._metrics(job), "actor/grad_norm": sum(norms) / len(norms)}

    def _objective(
        self, job: _Job, denominator: int, on_policy: bool, micro: MicroBatch, hidden: Tensor
    ) -> Tensor:
        def chunk_loss(chunk: slice, logprobs: Tensor, entropy: Tensor) -> Tensor:
            slots = micro.slots[chunk]
            if on_policy:
                job.old_logprobs[slots] = logprobs.detach()
            tokens = PolicyTokens(
                logprobs=logprobs,
                entropy=entropy,
                old_logprobs=job.old_logprobs[slots],
                rollout_logprobs=job.batch.rollout_logprobs[slots],
                reference_logprobs=None if job.reference_logprobs is None else job.reference_logprobs[slots],
                advantages=job.advantages[slots],
            )
            losses = job.loss(tokens)
            for name, values in {"loss": losses.loss, "entropy": entropy, **losses.metrics}.items():
                job.totals[f"actor/{name}"] += values.detach().sum()
            job.totals["rollout/logprob_gap"] += (tokens.old_logprobs - tokens.rollout_logprobs).abs().sum()
            return losses.loss.sum() / denominator

        weight = self.stages[-1].output_weight
        d_hidden = self._head(job.batch).backpropagate(hidden, micro.labels, chunk_loss, weight.main_grad)
        objective = (hidden * d_hidden).sum()  # has the gradient that the head found
        if self._config.overlap_grad_reduce:  # DDP starts reducing when autograd has visited every weight
            objective = objective + 0 * weight[0, 0]
        return objective

    def _metrics(self, job: _Job) -> dict[str, float]:
        own = {name: float(total) for name, total in job.totals.items()} if self.mesh.at.tp == 0 else {}
        shares = self.mesh.gather((self.mesh.at.dp, job.batch.computed, own))
        tokens = int(job.batch.index.trained.sum()) * self._config.epochs
        metrics: dict[str, float] = defaultdict(float)
        for _, _, totals in shares:
            for name, total in totals.items():
                metrics[name] += total / tokens
        metrics["tokens/total"] = int(job.batch.index.length.sum())
        metrics["tokens/computed"] = sum({dp: computed for dp, computed, _ in shares}.values())
        return metrics
