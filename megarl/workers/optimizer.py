"""Megatron's DDP and distributed AdamW around a model's stages."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from torch import Tensor

from megarl.config import TrainConfig
from megarl.errors import RunError
from megarl.models.gpt import Stage
from megarl.workers.host_adam import HostAdamW
from megarl.workers.offload import Offloadable


class Optimizer:
    """Megatron picks Transformer Engine's or apex's fused Adam where one imports, else torch's."""

    def __init__(self, stages: Sequence[Stage], config: TrainConfig) -> None:
        transformer = stages[0].config
        ddp = DistributedDataParallelConfig(
            grad_reduce_in_fp32=True,
            use_distributed_optimizer=True,
            overlap_grad_reduce=config.overlap_grad_reduce,
        )
        self.modules = [DistributedDataParallel(transformer, ddp, stage) for stage in stages]
        if config.overlap_grad_reduce:
            no_sync = [module.no_sync for module in self.modules]
            transformer.no_sync_func = no_sync if len(no_sync) > 1 else no_sync[0]
        self.megatron = get_megatron_optimizer(
            OptimizerConfig(
                optimizer="adam",
                lr=config.lr,
                adam_beta1=config.beta1,
                adam_beta2=config.beta2,
                adam_eps=config.eps,
                weight_decay=config.weight_decay,
                bf16=transformer.bf16,
                params_dtype=transformer.params_dtype,
                use_distributed_optimizer=True,
            ),
            self.modules,
        )
        self._max_norm = config.max_grad_norm
        parts = [part for part in self.megatron.chained_optimizers if part.optimizer]
        self._adams = [part.optimizer for part in parts]
        for adam in self._adams:
            for group in adam.param_groups:
                group["weight_decay"] = (
                    config.weight_decay * group["wd_mult"]
                )  # a scheduler's job in Megatron
                if isinstance(adam, torch.optim.AdamW):
                    group["fused"] = True
        self._host = HostAdamW(parts, config) if config.optimizer_offload else None
        # With no token count, Megatron only sums the gradients: the loss is already normalised.
        transformer.finalize_model_grads_func = lambda model, _, **rest: finalize_model_grads(
            model, None, **rest
        )
        self._parameters = [parameter for stage in stages for parameter in stage.parameters()]
        self.gradient_memory = Offloadable(lambda: (p.main_grad for p in self._parameters), keep=False)
        self.state_memory = Offloadable(self._state)

    def zero_gradients(self) -> None:
        for module in self.modules:
            module.zero_grad_buffer()
        self.megatron.zero_grad()

    @torch.no_grad()
    def step(self) -> float:
        """Returns the norm of the whole gradient before clipping."""
        self.megatron.prepare_grads()
        norm = float(self.megatron.get_grad_norm())
        if not math.isfinite(norm):
            raise RunError(f"the gradient's norm is {norm}; the weights were left as they were")
        gradients = [shard.grad for shard in self._shards() if shard.grad is not None]
        if 0 < self._max_norm < norm and gradients:
            torch._foreach_mul_(gradients, self._max_norm / (norm + 1e-6))
        if self._host:
            self._host.step()
            for module in self.modules:
                module.start_param_sync()
        else:
            self.megatron.step_with_ready_grads()
        return norm

    def _shards(self) -> list[Any]:
        return [shard for adam in self._adams for group in adam.param_groups for shard in group["params"]]

    def _state(self) -> Iterator[Tensor]:
        """Adam's moments, and the fp32 master weights. In fp32 the model's weights are the masters."""
        if self._parameters[0].dtype != torch.float32:
            yield from self._shards()
        for adam in self._adams:
            for state in adam.state.values():
                yield from (state[name] for name in ("exp_avg", "exp_avg_sq") if name in state)
