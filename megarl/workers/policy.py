"""A language model that gives logprobs. As it stands, the frozen reference."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from weakref import WeakValueDictionary

from megatron.core import parallel_state
from torch import Tensor

from megarl.batching.batch import Batch, MicroBatch, Update
from megarl.config.model import ModelConfig
from megarl.distributed.ranks import Mesh
from megarl.kernels.head import OutputHead
from megarl.models.pretrained import Pretrained
from megarl.workers.model import ShardedModel

# The first actor with an adapter on each source, whose base a reference can use.
_ADAPTED: WeakValueDictionary[tuple[int, int, str], "Policy"] = WeakValueDictionary()


class Policy(ShardedModel):
    """A language model that gives the logprobs of a batch's tokens. On its own, it is the frozen reference.

    With LoRA, a reference that is made after the actor shares the actor's base weights and runs with the
    adapter as it was at the start, so it needs no extra memory.
    """

    def __init__(self, source: Pretrained, config: ModelConfig, mesh: Mesh) -> None:
        key, self._is_borrowed = (id(source), id(mesh), config.dtype), False
        if type(self) is Policy and (actor := _ADAPTED.get(key)):
            self._borrow(actor)
            return
        super().__init__(source, config, mesh)
        if self.adapter:
            _ADAPTED.setdefault(key, self)

    def logprobs(self, batch: Batch, updates: Sequence[Update] | None = None) -> Tensor:
        """[trained] The logprob of each sampled token. Only the last pipeline stage has them; others get 0.

        With `updates`, only the tokens of those optimizer steps are scored.
        """
        chosen = batch.updates if updates is None else updates
        with self.adapter.as_at_the_start() if self.adapter and self._is_borrowed else nullcontext():
            return self._score(batch, chosen, partial(self._label_logprobs, batch))

    def _label_logprobs(self, batch: Batch, micro: MicroBatch, hidden: Tensor) -> Tensor:
        return self._head(batch).scores(hidden, micro.labels, micro.kept)[0]

    def _borrow(self, actor: "Policy") -> None:
        self.source, self.mesh, self.dtype, self.adapter = (
            actor.source,
            actor.mesh,
            actor.dtype,
            actor.adapter,
        )
        self.stages, self.placement, self.parameters = actor.stages, actor.placement, actor.parameters
        self._modules, self._is_borrowed, self.memories = list(actor.stages), True, []

    def _head(self, batch: Batch) -> OutputHead:
        group = parallel_state.get_tensor_model_parallel_group()
        return OutputHead(
            self.stages[-1].output_weight, self.source.architecture.vocab, batch.temperature, group
        )
