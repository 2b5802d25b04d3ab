"""A language model that computes logprobs: the reference model, and the base of the actor and teacher."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from weakref import WeakValueDictionary

from megatron.core import parallel_state
from torch import Tensor

from megarl.batching.batch import Batch, MicroBatch, Update
from megarl.config.model import ModelConfig
from megarl.distributed.ranks import Mesh
from megarl.errors import UserError
from megarl.kernels.head import OutputHead
from megarl.models.pretrained import Pretrained
from megarl.workers.model import ShardedModel

# The first LoRA actor for each source, mesh and dtype. A reference model shares its base weights.
_LORA_ACTORS: WeakValueDictionary[tuple[int, int, str], "Policy"] = WeakValueDictionary()


class Policy(ShardedModel):
    """A language model that gives the logprobs of a batch's tokens. On its own, it is the frozen reference.

    With LoRA, a reference that is made after the actor shares the actor's base weights and runs with the
    adapter as it was at the start, so it needs no extra memory.
    """

    def __init__(self, source: Pretrained, config: ModelConfig, mesh: Mesh) -> None:
        if source.architecture.scores:
            raise UserError(
                "with preference.trains=reward_model, the model has no logprobs; use a RewardModel"
            )
        key, self._shares_weights = (id(source), id(mesh), config.dtype), False
        if type(self) is Policy and (actor := _LORA_ACTORS.get(key)):
            self.source, self.mesh, self.dtype, self.adapter = source, mesh, actor.dtype, actor.adapter
            self.stages, self.placement, self.parameters = actor.stages, actor.placement, actor.parameters
            self._modules, self._shares_weights, self.memories = list(actor.stages), True, []
            self.tower_work = actor.tower_work
            return
        super().__init__(source, config, mesh)
        if self.adapter:
            _LORA_ACTORS.setdefault(key, self)

    def logprobs(self, batch: Batch, updates: Sequence[Update] | None = None) -> Tensor:
        """[trained] The logprob of each sampled token. Only the last pipeline stage has them; others get 0.

        With `updates`, only the tokens of those optimizer steps are scored.
        """
        chosen = batch.updates if updates is None else updates
        with self.adapter.use_initial_factors() if self.adapter and self._shares_weights else nullcontext():
            return self._score(batch, chosen, partial(self._label_logprobs, batch))

    def _label_logprobs(self, batch: Batch, micro: MicroBatch, hidden: Tensor) -> Tensor:
        return self._head(batch).scores(hidden, micro.labels, micro.support)[0]

    def _head(self, batch: Batch) -> OutputHead:
        group = parallel_state.get_tensor_model_parallel_group()
        weight, model = self.stages[-1].output_weight, self.source.architecture
        return OutputHead(weight, model.vocab, batch.temperature, group, cap=model.logit_cap)
