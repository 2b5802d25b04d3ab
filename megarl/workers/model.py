"""A transformer sharded over the mesh, run by Megatron's pipeline schedule."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from megarl.batching.batch import Batch, MicroBatch, Update
from megarl.compat.malloc import keep_freed_memory
from megarl.config.model import ModelConfig
from megarl.distributed.ranks import Mesh
from megarl.errors import UserError
from megarl.models.entries import Shape
from megarl.models.gpt import BuildOptions, build_stages
from megarl.models.placement import megatron_placement
from megarl.models.pretrained import Pretrained
from megarl.models.table import OUTPUT, constants
from megarl.workers.offload import Offloadable
from megarl.workers.replay import RouteReplay
from megarl.workers.retry import Pass
from megarl.workers.tower import TowerWork

OutputLoss = Callable[[MicroBatch, Tensor], Tensor | None]
"""Takes the last stage's output at the trained positions. Returns a scalar to differentiate, if any."""


class ShardedModel:
    """One rank's shard of a transformer, with the passes that all ranks run over it together."""

    _role = "reference model"  # in messages and metrics
    _recompute: bool | str = False  # `train.recompute`, for a model that learns
    _has_value_head = False
    _routes: RouteReplay | None = None  # under `train.replay_routing`, for the actor
    running: MicroBatch | None = None  # the latest micro-batch to start its forward pass

    def __init__(self, source: Pretrained, config: ModelConfig, mesh: Mesh) -> None:
        if config.dtype == "auto":
            raise UserError("model.dtype is still `auto`: build models from run.config, where it is resolved")
        self.source, self.mesh, self.dtype = source, mesh, getattr(torch, config.dtype)
        if mesh.device.type == "cpu":
            keep_freed_memory()
        value_head = self._has_value_head
        build = BuildOptions(self.dtype, config.layers == "te", self._recompute, value_head)
        self.stages = build_stages(source.architecture, build, mesh)
        self.tower_work = self._add_tower() if source.vision else None
        self.placement = megatron_placement(source.architecture, mesh.layout, build.te)
        shards = [s for s in self.placement.shards(mesh.rank) if not (value_head and s.name.endswith(OUTPUT))]
        chunks = torch.nn.ModuleList(self.stages)  # its parameters are named as the shards are
        actual = {
            n: tuple(p.shape) for n, p in chunks.named_parameters() if not (value_head and "value_head" in n)
        }
        differing = sorted({shard.name: shard.shape for shard in shards}.items() ^ actual.items())
        assert not differing, f"the parameter table and Megatron disagree on {differing[:4]}"
        self.adapter = None
        if source.adapter:
            self.adapter = source.adapter.attach(chunks, shards)
            self.placement = source.adapter.with_factors(self.placement)
        self.parameters: dict[str, Any] = dict(chunks.named_parameters())
        self._modules = self._wrap_stages()
        source.load(shards, self.parameters)
        if self.adapter:
            self.adapter.load()
        layers = {layer.number: layer for stage in self.stages for layer in stage.decoder.layers}
        for constant in (each for each in constants(source.architecture) if each.layer in layers):
            owner, _, name = constant.megatron.rpartition(".")
            values = source.constants[constant.name].to(mesh.device)
            setattr(layers[constant.layer].get_submodule(owner), name, values)
        self.parameter_memory = Offloadable(self.parameters.values)
        self.memories = [self.parameter_memory]  # everything that this model keeps on the device

    @property
    def revision(self) -> int:
        """A counter that increases whenever the weights change."""
        return 0  # a model without an optimizer is frozen

    def release_failed_pass(self) -> None:
        """Drops the tensors that would keep a failed pass's activations alive.

        For example, Megatron's token dispatchers keep the router's weights between dispatch and combine.
        """
        for parameter in self.parameters.values():
            parameter.grad = None
        for module in (module for stage in self.stages for module in stage.modules()):
            for holder in (module, getattr(module, "token_dispatcher", module)):
                for name, value in list(vars(holder).items()):
                    if isinstance(value, Tensor) and value.grad_fn is not None:
                        setattr(holder, name, None)

    def _add_tower(self) -> TowerWork:
        """Adds a tower that is in the parameter table to this rank's first stage, where the table has it."""
        vision, at, tower = self.source.vision, self.mesh.at, None
        assert vision
        if self.source.architecture.tower:
            self.stages[0].tower = tower = vision.build_tower(self.dtype, self.mesh.device)
            for parameter in tower.parameters():
                parameter.is_copy = at.tp > 0 or at.pp > 0  # type: ignore[attr-defined]
            if self._recompute:
                tower.recompute_layers()
        return TowerWork(vision, tower, self.stages, self.dtype, self.mesh)

    def _wrap_stages(self) -> list[Any]:
        """Returns the modules that the pipeline schedule runs. The weights are loaded afterwards."""
        return list(self.stages)

    def _snapshot_counts(self) -> Callable[[], None]:
        """Returns a function that restores the counters that passes update, before a retry."""
        return self._routes.snapshot() if self._routes else lambda: None

    def _score(
        self,
        batch: Batch,
        updates: Sequence[Update],
        score: Callable[[MicroBatch, Tensor], Tensor],
        shape: Shape = (),
    ) -> Tensor:
        """[trained, *shape] Each token's `score`. It is 0 outside `updates`, and before the last stage."""
        self.mesh.claim_device()
        result = batch.episode.new_zeros(len(batch.episode), *shape, dtype=torch.float32)

        def record(micro: MicroBatch, output: Tensor) -> None:
            result[micro.slots] = score(micro, output)

        run = partial(self._run, finish=record, backward=False)
        work = Pass(f"the {self._role}'s scoring pass", self, batch, run, self._snapshot_counts())
        micro_batches = [micro for update in updates for micro in update.micro_batches]
        if self.tower_work:
            self.tower_work.encode(batch, micro_batches, self.revision)
        with torch.no_grad():
            work.run_within_memory(micro_batches)
        return self._sum_over_cp(result)

    def _sum_over_cp(self, values: Tensor) -> Tensor:
        if self.mesh.layout.cp > 1 and values.numel():
            dist.all_reduce(values, group=parallel_state.get_context_parallel_group())
        return values

    def _run(self, micro_batches: Sequence[MicroBatch], finish: OutputLoss, backward: bool) -> None:
        def loss_func(micro: MicroBatch, hidden: Tensor) -> tuple[Tensor, int, None]:
            loss = finish(micro, hidden.index_select(0, micro.rows))
            return hidden.new_zeros(()) if loss is None else loss, 0, None

        def forward(pending: Iterator[MicroBatch], module: Any) -> tuple[Tensor, Callable[..., Any]]:
            micro = self.running = next(pending)
            routes = self._routes.forced_routes(micro.trees, self.revision) if self._routes else None
            images = self.tower_work.place if self.tower_work else None
            return module(micro.trees, routes, images), partial(loss_func, micro)

        layout = self.mesh.layout
        if micro_batches:
            get_forward_backward_func()(
                forward_step_func=forward,
                data_iterator=[iter(micro_batches) for _ in self._modules],
                model=self._modules,
                num_microbatches=len(micro_batches),
                seq_length=layout.tp * layout.cp,  # unused: stages tell each other their shapes
                micro_batch_size=1,
                forward_only=not backward,
            )
