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
from megarl.workers.schedule import learning_rate

_MOMENTS = ("exp_avg", "exp_avg_sq")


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
        self._config = config
        self.steps = self._skipped_in_a_row = 0
        self.lr = config.lr
        self._parts = parts = [part for part in self.megatron.chained_optimizers if part.optimizer]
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
        """Returns the norm of the whole gradient before clipping. If that is not finite, nothing changes."""
        self.megatron.prepare_grads()
        norm = float(self.megatron.get_grad_norm())
        if not math.isfinite(norm):
            self._skipped_in_a_row += 1
            if self._skipped_in_a_row > self._config.max_skipped_updates:
                raise RunError(
                    f"the gradient's norm is {norm}, and has not been finite in {self._skipped_in_a_row} "
                    "updates in a row (train.max_skipped_updates). None of them reached the weights"
                )
            return norm
        self.steps, self._skipped_in_a_row = self.steps + 1, 0
        gradients = [shard.grad for shard in self._shards() if shard.grad is not None]
        if 0 < self._config.max_grad_norm < norm and gradients:
            torch._foreach_mul_(gradients, self._config.max_grad_norm / (norm + 1e-6))
        if self._host:
            self._host.step()
            for module in self.modules:
                module.start_param_sync()
        else:
            self.megatron.step_with_ready_grads()
        return norm

    def schedule(self, step: int) -> None:
        self.lr = learning_rate(self._config, step)
        for adam in self._updaters():
            for group in adam.param_groups:
                group["lr"] = self.lr

    def owned(self) -> Iterator[tuple[Tensor, int, dict[str, Tensor]]]:
        """This rank's run of each flattened parameter: where it starts, its fp32 weights and its moments."""
        for part in self._parts:
            for parameter, (group, place) in part.model_param_group_index_map.items():
                adam, master = part.optimizer, part.optimizer.param_groups[group]["params"][place]
                if self._host:
                    adam, master = self._host.adam, self._host.masters[master]
                state = adam.state[master]
                if not state:  # Adam would make these in its first step
                    state |= {name: torch.zeros_like(master) for name in _MOMENTS}
                    if isinstance(adam, torch.optim.AdamW):
                        state["step"] = master.new_zeros(())
                start = part._get_model_param_range_map(parameter)["param"].start
                yield parameter, start, {"weight": master} | {name: state[name] for name in _MOMENTS}

    @torch.no_grad()
    def resume(self, steps: int) -> None:
        """Call this after filling what `owned` gives. The model's weights then follow from the masters."""
        self.steps = steps
        for adam in self._updaters():
            if isinstance(adam, torch.optim.AdamW):
                for state in adam.state.values():
                    state["step"].fill_(steps)
            else:  # the fused Adams count by group
                for group in adam.param_groups:
                    group["step"] = steps
        if self._host:
            self._host.publish()
        else:
            for part in self._parts:
                part._copy_main_params_to_model_params()
        for module in self.modules:
            module.start_param_sync()

    def _updaters(self) -> list[Any]:
        return [self._host.adam] if self._host else self._adams

    def _shards(self) -> list[Any]:
        return [shard for adam in self._adams for group in adam.param_groups for shard in group["params"]]

    def _state(self) -> Iterator[Tensor]:
        """Adam's moments, and the fp32 master weights. In fp32 the model's weights are the masters."""
        if self._parameters[0].dtype != torch.float32:
            yield from self._shards()
        for adam in self._adams:
            for state in adam.state.values():
                yield from (state[name] for name in _MOMENTS if name in state)
