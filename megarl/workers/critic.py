"""The value model: the same transformer, with one output for each position."""

import logging
from dataclasses import replace
from typing import Any, Protocol

from torch import Tensor

from megarl.batching.batch import Batch, MicroBatch
from megarl.distributed.ranks import Mesh
from megarl.errors import UserError
from megarl.models.config import ModelConfig
from megarl.models.pretrained import Pretrained
from megarl.objective import Objective, Values
from megarl.workers.config import CriticConfig, TrainConfig
from megarl.workers.learner import Learner, LossSums, columns_at

logger = logging.getLogger(__name__)


class ValueAlgorithm(Protocol):
    def value_objective(self, experience: Any, clip: float) -> Objective: ...


class Critic(Learner):
    """It starts from the actor's checkpoint with a head of zeros, and has an optimizer of its own."""

    _role = "critic"

    def __init__(
        self, source: Pretrained, model: ModelConfig, train: TrainConfig, config: CriticConfig, mesh: Mesh
    ) -> None:
        if config.warmup_steps >= train.steps > 0 and mesh.rank == 0:
            logger.warning(
                f"critic.warmup_steps={config.warmup_steps} lasts the whole run, so the actor will not learn"
            )
        super().__init__(source, model, replace(train, lr=config.lr), mesh, value_head=True)
        self._clip = config.clip

    def values(self, batch: Batch) -> Tensor:
        """[trained] The value of the state from which each token was sampled, on the last pipeline stage."""
        return self._score(batch, batch.updates, lambda micro, values: values)

    def learn(self, batch: Batch, objective: Objective) -> dict[str, float]:
        """Takes the batch's optimizer steps on an objective whose terms take `Values`. Returns metrics."""
        objective.check(batch)
        if objective.whole_turns:
            raise UserError("the critic's terms see arbitrary runs of tokens, so whole_turns must be off")
        columns, sums = {**batch.columns, **objective.columns}, LossSums(objective.weights(batch))

        def loss(number: int, micro: MicroBatch, values: Tensor) -> Tensor:
            return sums.add(micro.slots, objective.losses(Values(values, columns_at(columns, micro.slots))))

        metrics = self._optimise(batch, sums, loss)
        return {**{f"critic/{name}": value for name, value in metrics.items()}, **objective.metrics}

    def update(self, experience: Any, algorithm: ValueAlgorithm) -> dict[str, float]:
        """Short for `learn` on the algorithm's value objective."""
        return self.learn(experience.batch, algorithm.value_objective(experience, self._clip))

    def _trial_loss(self, batch: Batch, micro: MicroBatch, output: Tensor) -> Tensor:
        return output.sum()
