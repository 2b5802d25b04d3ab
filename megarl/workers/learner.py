"""The base class of the models that learn: a model with an optimizer, its gradients and its metrics."""

import logging
import math
from collections.abc import Callable, Sequence
from functools import partial
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from megarl.batching.batch import Batch, MicroBatch, Update
from megarl.config.model import ModelConfig
from megarl.config.train import TrainConfig
from megarl.distributed.ranks import Mesh
from megarl.errors import UserError
from megarl.kernels.head import ChunkLoss
from megarl.models.pretrained import Pretrained
from megarl.objective import Objective, Unit
from megarl.workers.loss import BatchLoss, LossSums
from megarl.workers.model import ShardedModel
from megarl.workers.optimizer import Optimizer, wrap_in_ddp
from megarl.workers.retry import Pass

logger = logging.getLogger(__name__)


class Learner(ShardedModel):
    """A model with an optimizer: the actor, the critic or a reward model."""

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
        update = batch.updates[0]
        self._compute_gradient(
            batch,
            update,
            partial(self._run, finish=partial(self._trial_loss, batch), backward=True),
            LossSums(),
            "trial of the worst micro-batch",
        )

    def _trial_loss(self, batch: Batch, micro: MicroBatch, output: Tensor) -> Tensor:
        """A dummy loss that takes as much memory as a real one. The actor's also runs the head."""
        return self._differentiable(
            batch, micro, output, lambda chunk, *outputs: torch.stack(outputs).sum(), None
        )

    def _outputs(self, batch: Batch, micro: MicroBatch, output: Tensor, ids: Tensor | None) -> Tensor:
        """[trained here, n] What `BatchLoss` calls outputs, from the last stage's: here, the values."""
        return output[:, None]

    def _differentiable(
        self, batch: Batch, micro: MicroBatch, output: Tensor, loss: ChunkLoss, ids: Tensor | None
    ) -> Tensor:
        """A scalar whose gradient in the last stage's `output` is that of `loss`."""
        return loss(slice(None), output)

    def _learn_values(self, batch: Batch, objective: Objective) -> dict[str, float]:
        """`learn`, for a model with a value head."""
        if objective.whole_turns or objective.logprobs_at:
            raise UserError(
                f"the {self._role}'s terms are not given whole turns or logprobs: "
                "leave whole_turns and logprobs_at off"
            )
        return {**self._take_steps(BatchLoss(batch, objective, self._sum_over_cp)), **objective.metrics}

    def _take_steps(
        self, loss: BatchLoss, before_first_step: Callable[[], object] = lambda: None
    ) -> dict[str, float]:
        """Takes the batch's optimizer steps, and returns their metrics."""
        batch, norms = loss.batch, []

        def finish(micro: MicroBatch, output: Tensor) -> Tensor:
            ids = loss.ids(micro)
            of_chunks = loss.of_chunks(micro, partial(self._outputs, batch, micro, output, ids))
            return self._differentiable(batch, micro, output, of_chunks, ids)

        def run(micro_batches: Sequence[MicroBatch], is_cut: bool) -> None:
            loss.settle((), ())
            if is_cut or loss.cuts_a_unit(micro_batches):  # a retry may have cut them again
                self._settle(loss, micro_batches)
            self._run(micro_batches, finish, backward=True)

        for number, update in enumerate(self._updates(batch)):
            loss.begin_update(update.samples, checks_unit=number == 0)
            # Under EP a pass involves other DP ranks, so all must make the same passes.
            is_cut = loss.unit >= Unit.EPISODE and self.mesh.reduce(
                loss.cuts_a_unit(update.micro_batches), max
            )
            self._compute_gradient(batch, update, partial(run, is_cut=bool(is_cut)), loss.sums)
            if number == 0:
                if problem := self.mesh.first(loss.problem()):
                    raise UserError(problem)
                before_first_step()
            norms.append(self.optimizer.step())
        finite = list(filter(math.isfinite, norms))
        if len(finite) < len(norms) and self.mesh.rank == 0:
            logger.warning("a gradient was not finite, so its update was skipped")
        metrics = self._means(loss, self._config.epochs) | {
            "lr": self.optimizer.lr,
            "grad_norm": fmean(finite or norms),
            "skipped_updates": len(norms) - len(finite),
        }
        return {f"{self._role.replace(' ', '_')}/{name}": value for name, value in metrics.items()}

    def _settle(self, loss: BatchLoss, micro_batches: Sequence[MicroBatch]) -> None:
        """Evaluates the loss on the results of a forward pass."""
        outputs: dict[int, Tensor] = {}

        def record(micro: MicroBatch, output: Tensor) -> None:
            outputs[id(micro)] = self._outputs(loss.batch, micro, output, loss.ids(micro))

        with torch.no_grad():
            self._run(micro_batches, record, backward=False)
        if outputs:  # on the last pipeline stage
            loss.settle(micro_batches, [outputs[id(micro)] for micro in micro_batches])

    def _updates(self, batch: Batch) -> Sequence[Update]:
        """The batch's optimizer steps, through all epochs."""
        if not self._config.steps:
            raise UserError("train.steps=0 only evaluates, so there is no optimizer to learn with")
        return batch.updates * self._config.epochs

    def _compute_gradient(
        self,
        batch: Batch,
        update: Update,
        run: Callable[[Sequence[MicroBatch]], None],
        sums: LossSums,
        purpose: str = "update",
    ) -> None:
        """Leaves the update's gradient, summed over DP, in the optimizer's buffers. `run` adds to `sums`."""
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
        work = Pass(f"the {self._role}'s {purpose}", self, batch, run, undo, self.optimizer.reduction)
        work.run_within_memory(update.micro_batches)
        if self.tower_work:
            self.tower_work.backpropagate(batch, update.micro_batches)

    def _means(self, loss: BatchLoss, epochs: int) -> dict[str, float]:
        """The loss as a mean over optimizer steps, and the terms' metrics over all ranks."""
        batch, sums = loss.batch, loss.sums
        local = {name: float(total) for name, total in sums.sums.items()} if self.mesh.at.tp == 0 else {}
        extremes = {key: float(value) for key, value in sums.extremes.items()}
        totals, extremes = self.mesh.add_up(local), self.mesh.reduce(extremes, _larger) or {}
        steps, tokens = len(batch.updates) * epochs, batch.trained * epochs
        means = {name: total / (steps if name == "loss" else tokens) for name, total in totals.items()}
        return means | {name: sign * value for (name, sign), value in extremes.items()}


def _larger(first: dict[Any, float], second: dict[Any, float]) -> dict[Any, float]:
    return {key: max(each[key] for each in (first, second) if key in each) for key in first | second}
