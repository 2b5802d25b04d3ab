"""The value model: the same transformer, with one output for each position."""

from dataclasses import replace

from torch import Tensor

from megarl.algorithms.algorithm import Algorithm
from megarl.algorithms.experience import Experience
from megarl.algorithms.losses import value_loss
from megarl.batching.batch import Batch, MicroBatch
from megarl.config import CriticConfig, ModelConfig, TrainConfig
from megarl.distributed import Mesh
from megarl.models.pretrained import Pretrained
from megarl.workers.learner import Learner, Tally


class Critic(Learner):
    """It starts from the actor's checkpoint with a head of zeros, and has an optimizer of its own."""

    def __init__(
        self, source: Pretrained, model: ModelConfig, train: TrainConfig, config: CriticConfig, mesh: Mesh
    ) -> None:
        super().__init__(source, model, replace(train, lr=config.lr), mesh, value_head=True)
        self._clip = config.clip

    def values(self, batch: Batch) -> Tensor:
        """[trained] The value of the state from which each token was sampled, on the last pipeline stage."""
        return self._score(batch, batch.updates, lambda micro, values: values)

    def update(self, experience: Experience, algorithm: Algorithm) -> dict[str, float]:
        old, targets = experience.values, algorithm.value_targets(experience)
        assert old is not None
        tally = Tally(algorithm.weights(experience.batch))

        def objective(number: int, micro: MicroBatch, values: Tensor) -> Tensor:
            return tally.add(
                micro.slots, value_loss(values, old[micro.slots], targets[micro.slots], self._clip)
            )

        metrics = self._learn(experience.batch, tally, objective)
        spread = experience.variance(targets)
        metrics["explained_variance"] = (
            1 - experience.variance(targets - old) / spread if spread > 1e-12 else 0
        )
        metrics["value"] = experience.mean(old)
        return {f"critic/{name}": value for name, value in metrics.items()}
