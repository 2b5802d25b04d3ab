"""A reward model in training: a transformer with a scalar head on the conversation's last token."""

from torch import Tensor

from megarl.batching.batch import Batch
from megarl.config.model import ModelConfig
from megarl.config.train import TrainConfig
from megarl.distributed.ranks import Mesh
from megarl.errors import UserError
from megarl.models.pretrained import Pretrained
from megarl.objective import Objective
from megarl.workers.trainee import Trainee


class RewardModel(Trainee):
    """A sequence classifier with one label. From a language model, its head starts at zero."""

    _role = "reward model"

    def __init__(self, source: Pretrained, model: ModelConfig, config: TrainConfig, mesh: Mesh) -> None:
        if not source.architecture.scores:
            raise UserError("a RewardModel needs preference.trains=reward_model")
        super().__init__(source, model, config, mesh)

    def scores(self, batch: Batch) -> Tensor:
        """[trained] The score of each of this rank's conversations, on the last pipeline stage."""
        return self._score(batch, batch.updates, lambda micro, values: values)

    def learn(self, batch: Batch, objective: Objective) -> dict[str, float]:
        """Takes the batch's optimizer steps on an objective whose terms take `Values`. Returns metrics."""
        return self._learn_values(batch, objective)
