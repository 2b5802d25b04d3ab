"""The critic: the actor's transformer with a scalar value head."""

import logging
from dataclasses import replace

from torch import Tensor

from megarl.batching.batch import Batch
from megarl.config.model import ModelConfig
from megarl.config.train import CriticConfig, TrainConfig
from megarl.distributed.ranks import Mesh
from megarl.models.pretrained import Pretrained
from megarl.objective import Objective
from megarl.workers.learner import Learner

logger = logging.getLogger(__name__)


class Critic(Learner):
    """The value model. It starts from the actor's checkpoint with a zero head, and has its own optimizer."""

    _role, _has_value_head = "critic", True

    def __init__(
        self, source: Pretrained, model: ModelConfig, train: TrainConfig, config: CriticConfig, mesh: Mesh
    ) -> None:
        if config.warmup_steps >= train.steps > 0 and mesh.rank == 0:
            logger.warning(
                f"critic.warmup_steps={config.warmup_steps} lasts the whole run, so the actor will not learn"
            )
        super().__init__(source, model, replace(train, lr=config.lr), mesh)

    def values(self, batch: Batch) -> Tensor:
        """[trained] The value of the state from which each token was sampled, on the last pipeline stage."""
        return self._score(batch, batch.updates, lambda micro, values: values)

    def learn(self, batch: Batch, objective: Objective) -> dict[str, float]:
        """Takes the batch's optimizer steps on an objective whose terms take `Values`. Returns metrics."""
        return self._learn_values(batch, objective)
