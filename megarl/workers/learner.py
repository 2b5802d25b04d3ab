"""The base class of the actor and the critic: a model with an optimizer, its gradients and its metrics."""

import logging
import math
from collections.abc import Mapping, Sequence
from functools import partial
from statistics import fmean
from typing import Any

from torch import Tensor

from megarl.batching.batch import Batch, MicroBatch, Update
from megarl.config.model import ModelConfig
from megarl.config.train import TrainConfig
from megarl.distributed.ranks import Mesh
from megarl.errors import UserError
from megarl.models.pretrained import Pretrained
from megarl.objective import TokenLosses
from megarl.workers.model import OutputLoss, ShardedModel
from megarl.workers.optimizer import Optimizer, wrap_in_ddp
from megarl.workers.retry import Pass

logger = logging.getLogger(__name__)

Slots = Tensor | slice
"""Indices into a batch's per-token tensors."""


class LossSums:
    """Accumulates the weighted token losses and their metrics, on the device."""

    def __init__(self, weights: Tensor) -> None:
        self._weights = weights
        self.sums: dict[str, Tensor] = {}

    def add(self, slots: Slots, losses: TokenLosses, copies: int = 1) -> Tensor:
        """Adds tokens and returns their weighted loss. `copies` CP ranks add these same tokens."""
        loss = (losses.loss * self._weights[slots]).sum()
        for name, values in {**losses.metrics, "loss": loss}.items():
            # Not in place, because a retry goes back to the earlier sums.
            self.sums[name] = self.sums.get(name, 0) + values.detach().sum() / copies
        return loss


def columns_at(columns: Mapping[str, Tensor], slots: Slots) -> dict[str, Tensor]:
    return {name: values[slots] for name, values in columns.items()}


class Learner(ShardedModel):
    """A model with an optimizer: the actor or the critic."""

    def __init__(self, source: Pretrained, model: ModelConfig, config: TrainConfig, mesh: Mesh) -> None:
        self._config, self._recompute = config, config.recompute
        super().__init__(source, model, mesh)
        if config.steps:
            self.optimizer = Optimizer(self._modules, config, mesh)
            self.memories += [self.optimizer.gradient_memory, self.optimizer.state_memory]

    @property
    def revision(self) -> int:
        """Always 0 with `train.steps=0`."""
        return self.optimizer.revision if self._config.steps else 0

    def _wrap_stages(self) -> list[Any]:
        if not self._config.steps:
            return super()._wrap_stages()
        if self.source.architecture.tower and self._config.overlap_grad_reduce:
            # DDP reduces a bucket once autograd has visited all its parameters, but the tower runs later.
            self.stages[0].idle_parameters = list(self.stages[0].tower.parameters())
        return wrap_in_ddp(self.stages, self._config)

    def state_dict(self) -> dict[str, int]:
        return {"optimizer_steps": self.optimizer.steps, "first_step": self.optimizer.first_step}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.optimizer.resume(state["optimizer_steps"], state.get("first_step", 1))

    def try_update(self, batch: Batch) -> None:
        """Computes and discards the gradient of a dummy loss, to find out whether the batch fits."""
        loss, sums = partial(self._trial_loss, batch), LossSums(batch.episode.new_empty(0))
        self._compute_gradient(batch, batch.updates[0], loss, sums, "trial of the worst micro-batch")

    def _trial_loss(self, batch: Batch, micro: MicroBatch, output: Tensor) -> Tensor:
        """A dummy loss that takes as much memory as a real one. The actor's also runs the head."""
        return output.sum()

    def _updates(self, batch: Batch) -> Sequence[Update]:
        """The batch's optimizer steps, through all epochs."""
        if not self._config.steps:
            raise UserError("train.steps=0 only evaluates, so there is no optimizer to learn with")
        return batch.updates * self._config.epochs

    def _compute_gradient(
        self, batch: Batch, update: Update, loss: OutputLoss, sums: LossSums, purpose: str = "update"
    ) -> None:
        """Leaves the update's gradient, summed over DP, in the optimizer's buffers. `loss` adds to `sums`."""
        self.mesh.claim_device()
        sums_before, restore_counts = dict(sums.sums), self._snapshot_counts()

        def undo() -> None:
            sums.sums = dict(sums_before)
            restore_counts()
            self.optimizer.zero_gradients()
            if self.tower_work:
                self.tower_work.forget_gradients()

        self.optimizer.zero_gradients()
        if self.tower_work:
            self.tower_work.encode(batch, update.micro_batches, self.revision)
        run = partial(self._run, finish=loss, backward=True)
        work = Pass(f"the {self._role}'s {purpose}", self, batch, run, undo, self.optimizer.reduction)
        work.run_within_memory(update.micro_batches)
        if self.tower_work:
            self.tower_work.backpropagate(batch, update.micro_batches)

    def _metrics(self, batch: Batch, sums: LossSums, norms: Sequence[float]) -> dict[str, float]:
        """The loss and gradient norm as means over optimizer steps, and other sums as means over tokens."""
        finite = list(filter(math.isfinite, norms))
        if len(finite) < len(norms) and self.mesh.rank == 0:
            logger.warning("a gradient was not finite, so its update was skipped")
        local = {name: float(total) for name, total in sums.sums.items()} if self.mesh.at.tp == 0 else {}
        totals, tokens = self.mesh.add_up(local), batch.trained * self._config.epochs
        metrics = {
            **{name: total / (len(norms) if name == "loss" else tokens) for name, total in totals.items()},
            "lr": self.optimizer.lr,
            "grad_norm": fmean(finite or norms),
            "skipped_updates": len(norms) - len(finite),
        }
        return {f"{self._role}/{name}": value for name, value in metrics.items()}
