"""A language model spread over the mesh, and passes of Megatron's pipeline schedule over it."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from megarl.batching.batch import Batch, MicroBatch, Update
from megarl.config import ModelConfig
from megarl.distributed import Mesh
from megarl.kernels.head import OutputHead
from megarl.models.gpt import build_stages
from megarl.models.placement import megatron_placement
from megarl.models.pretrained import Pretrained
from megarl.workers.offload import Offloadable

Finish = Callable[[MicroBatch, Tensor], Tensor | None]
"""Takes the last stage's hidden states, [trained here, hidden]. Returns a scalar to differentiate, if any."""


class Policy:
    """As it stands, the frozen reference model. `Actor` makes it trainable."""

    def __init__(self, source: Pretrained, config: ModelConfig, mesh: Mesh, recompute: bool = False) -> None:
        self.source, self.mesh = source, mesh
        te = config.layers == "te"
        self.stages = build_stages(source, getattr(torch, config.dtype), te, recompute, mesh)
        self.placement = megatron_placement(source.architecture, mesh.layout, te)
        self.parameters: dict[str, Any] = {
            f"{chunk}.{name}": parameter
            for chunk, stage in enumerate(self.stages)
            for name, parameter in stage.named_parameters()
        }
        shards = self.placement.shards(mesh.rank)
        actual = {name: tuple(parameter.shape) for name, parameter in self.parameters.items()}
        differing = sorted({shard.name: shard.shape for shard in shards}.items() ^ actual.items())
        assert not differing, f"the parameter table and Megatron disagree on {differing[:4]}"
        source.load(shards, self.parameters)
        self.parameter_memory = Offloadable(self.parameters.values)
        self._modules: list[Any] = list(self.stages)

    def logprobs(self, batch: Batch, updates: Sequence[Update] | None = None) -> Tensor:
        """[trained] logprobs on the last pipeline stage, and zeros elsewhere or outside `updates`."""
        result = torch.zeros_like(batch.rollout_logprobs)

        def record(micro: MicroBatch, hidden: Tensor) -> None:
            result[micro.slots] = self._head(batch).logprobs(hidden, micro.labels)

        chosen = batch.updates if updates is None else updates
        with torch.no_grad():
            self._run([micro for update in chosen for micro in update.micro_batches], record, backward=False)
        if self.mesh.layout.cp > 1:
            dist.all_reduce(result, group=parallel_state.get_context_parallel_group())
        return result

    def _head(self, batch: Batch) -> OutputHead:
        group = parallel_state.get_tensor_model_parallel_group()
        return OutputHead(
            self.stages[-1].output_weight, self.source.architecture.vocab, batch.temperature, group
        )

    def _run(self, micro_batches: Sequence[MicroBatch], finish: Finish, backward: bool) -> None:
        def conclude(micro: MicroBatch, hidden: Tensor) -> tuple[Tensor, int, None]:
            objective = finish(micro, hidden.index_select(0, micro.rows))
            return hidden.new_zeros(()) if objective is None else objective, 0, None

        def forward(pending: Iterator[MicroBatch], module: Any) -> tuple[Tensor, Callable[..., Any]]:
            micro = next(pending)
            return module(micro.forest), partial(conclude, micro)

        if micro_batches:
            get_forward_backward_func()(
                forward_step_func=forward,
                data_iterator=[iter(micro_batches) for _ in self._modules],
                model=self._modules,
                num_microbatches=len(micro_batches),
                seq_length=self.mesh.layout.tp
                * self.mesh.layout.cp,  # unused: stages tell each other their shapes
                micro_batch_size=1,
                forward_only=not backward,
            )
