"""What the actor and the critic share: an optimizer, and the steps that it takes on a batch."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from statistics import fmean
from typing import Any

from torch import Tensor

from megarl.algorithms.losses import TokenLosses
from megarl.batching.batch import Batch, MicroBatch
from megarl.config import ModelConfig, TrainConfig
from megarl.distributed import Mesh
from megarl.models.pretrained import Pretrained
from megarl.workers.model import ShardedModel
from megarl.workers.optimizer import Optimizer, wrap_in_ddp

logger = logging.getLogger(__name__)


class Tally:
    """Weighs token losses, and sums them and their metrics on the device."""

    def __init__(self, weights: Tensor) -> None:
        self._weights = weights
        self.sums: dict[str, Tensor | int] = defaultdict(int)

    def add(self, slots: Tensor | slice, losses: TokenLosses, copies: int = 1) -> Tensor:
        """`copies` ranks of one DP share add these same tokens, TP ranks aside."""
        objective = (losses.loss * self._weights[slots]).sum()
        for name, values in {**losses.metrics, "loss": objective}.items():
            self.sums[name] += values.detach().sum() / copies
        return objective


class Learner(ShardedModel):
    def __init__(
        self,
        source: Pretrained,
        model: ModelConfig,
        config: TrainConfig,
        mesh: Mesh,
        value_head: bool = False,
    ) -> None:
        self._config = config
        super().__init__(source, model, mesh, config.recompute, value_head)
        self.optimizer = Optimizer(self._modules, config, mesh)
        self.memories += [self.optimizer.gradient_memory, self.optimizer.state_memory]

    def _wrap(self) -> list[Any]:
        return wrap_in_ddp(self.stages, self._config)

    def state_dict(self) -> dict[str, int]:
        return {"optimizer_steps": self.optimizer.steps}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.optimizer.resume(state["optimizer_steps"])

    def _learn(
        self, batch: Batch, tally: Tally, objective: Callable[[int, MicroBatch, Tensor], Tensor]
    ) -> dict[str, float]:
        """`objective` also gets the optimizer step's number. Metrics are means over steps or tokens."""
        norms = []
        for number, update in enumerate(batch.updates * self._config.epochs):
            self.optimizer.zero_gradients()
            self._run(update.micro_batches, partial(objective, number), backward=True)
            norms.append(self.optimizer.step())
        tokens = batch.trained * self._config.epochs
        finite = list(filter(math.isfinite, norms))
        if len(finite) < len(norms) and self.mesh.rank == 0:
            logger.warning("a gradient was not finite, so its update was skipped")
        metrics: dict[str, float] = defaultdict(float, lr=self.optimizer.lr, grad_norm=fmean(finite or norms))
        metrics["skipped_updates"] = len(norms) - len(finite)
        own = {name: float(total) for name, total in tally.sums.items()} if self.mesh.at.tp == 0 else {}
        for sums in self.mesh.gather(own):
            for name, total in sums.items():
                metrics[name] += total / (len(norms) if name == "loss" else tokens)
        return metrics
