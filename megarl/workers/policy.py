"""A language model that gives logprobs. As it stands, the frozen reference."""

from collections.abc import Sequence

from megatron.core import parallel_state
from torch import Tensor

from megarl.batching.batch import Batch, Update
from megarl.kernels.head import OutputHead
from megarl.workers.model import ShardedModel


class Policy(ShardedModel):
    def logprobs(self, batch: Batch, updates: Sequence[Update] | None = None) -> Tensor:
        """[trained] on the last pipeline stage; zeros elsewhere, and outside `updates`."""
        chosen = batch.updates if updates is None else updates
        return self._score(
            batch, chosen, lambda micro, hidden: self._head(batch).scores(hidden, micro.labels, micro.kept)[0]
        )

    def _head(self, batch: Batch) -> OutputHead:
        group = parallel_state.get_tensor_model_parallel_group()
        return OutputHead(
            self.stages[-1].output_weight, self.source.architecture.vocab, batch.temperature, group
        )
