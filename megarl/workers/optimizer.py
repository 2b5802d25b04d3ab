"""Megatron's DDP around a model's stages, and the steps that AdamW takes on their gradients."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from torch import Tensor

from megarl.compat.device_memory import return_to_driver
from megarl.config.train import TrainConfig
from megarl.distributed.ranks import Mesh
from megarl.errors import NotFinite
from megarl.models.gpt import Stage
from megarl.workers.adam import DeviceAdamW, HostAdamW, Share, owned_shares
from megarl.workers.offload import Offloadable
from megarl.workers.reduction import GradientReduction
from megarl.workers.retry import coupling
from megarl.workers.schedule import learning_rate


def wrap_in_ddp(stages: Sequence[Stage], config: TrainConfig) -> list[Any]:
    """Moves the parameters into DDP's flat buffers. Their values are lost, so load them afterwards."""
    parameters = [
        parameter for stage in stages for parameter in stage.parameters() if parameter.requires_grad
    ]
    for parameter in parameters:
        # Else the weights would be on the device twice while the buffers are made.
        parameter.data = parameter.new_zeros(()).expand_as(parameter)
    return_to_driver(parameters[0].device)
    transformer = stages[0].config
    ddp = DistributedDataParallelConfig(
        grad_reduce_in_fp32=True,
        use_distributed_optimizer=True,
        overlap_grad_reduce=config.overlap_grad_reduce,
    )
    modules = [DistributedDataParallel(transformer, ddp, stage) for stage in stages]
    if config.overlap_grad_reduce:
        no_sync = [module.no_sync for module in modules]
        transformer.no_sync_func = no_sync if len(no_sync) > 1 else no_sync[0]
    # With no token count, Megatron only sums the gradients: the loss is already normalised.
    transformer.finalize_model_grads_func = lambda model, _, **rest: finalize_model_grads(model, None, **rest)
    return modules


class Optimizer:
    def __init__(self, modules: Sequence[Any], config: TrainConfig, mesh: Mesh) -> None:
        self.modules, self._config, self._mesh = modules, config, mesh
        self.steps = self._skipped_in_a_row = 0
        self.revision = 0  # goes up whenever the weights change
        self.first_step = 1  # of the run, in which it first updated; its schedule counts from there
        self.lr = config.lr
        # Returns once nobody reads the masters and moments any more, such as a checkpoint's writer.
        self.wait_for_readers: Callable[[], None] = lambda: None
        self._shares = list(owned_shares(modules))
        names = {
            parameter: name
            for module in modules
            for name, parameter in module.named_parameters()
            if parameter.requires_grad
        }
        self._in_norm = [
            share.gradient for share in self._shares if _is_first_copy(share, names[share.parameter], mesh)
        ]
        self._adam = (
            HostAdamW(modules, self._shares, config)
            if config.optimizer_offload
            else DeviceAdamW(modules, config)
        )
        self.gradient_memory = Offloadable(lambda: (parameter.main_grad for parameter in names), keep=False)
        self.state_memory = Offloadable(self._adam.on_device)
        self.reduction = None if coupling(mesh.layout) else GradientReduction(modules[0])

    def allocate_state(self) -> None:
        """Adam would make its moments, all zero, only in its first step."""
        for share in self._shares:
            self._adam.state(share)

    def zero_gradients(self) -> None:
        if self.reduction:
            self.reduction.reset()
        for module in self.modules:
            module.zero_grad_buffer()

    @torch.no_grad()
    def step(self) -> float:
        """Returns the norm of the whole gradient before clipping. If that is not finite, nothing changes."""
        self.wait_for_readers()
        norm = self._gradient_norm()
        if not math.isfinite(norm):
            self._skipped_in_a_row += 1
            if self._skipped_in_a_row > self._config.max_skipped_updates:
                raise NotFinite(
                    f"the gradient's norm is {norm}, and has not been finite in {self._skipped_in_a_row} "
                    "updates in a row (train.max_skipped_updates). None of them reached the weights"
                )
            return norm
        self.steps, self._skipped_in_a_row = self.steps + 1, 0
        self.revision += 1  # ahead of the change, so that a failure within it shows
        if 0 < self._config.max_grad_norm < norm and self._shares:
            gradients = [share.gradient for share in self._shares]
            torch._foreach_mul_(gradients, self._config.max_grad_norm / (norm + 1e-6))
        self._adam.step()
        return norm

    def schedule(self, step: int) -> None:
        """Sets the rate for a step of the run. One that has been idle so far has its whole warm-up ahead."""
        if self.steps == self._skipped_in_a_row == 0:
            self.first_step = step
        idle = self.first_step - 1
        self.lr = learning_rate(replace(self._config, steps=self._config.steps - idle), step - idle)
        for adam in self._adam.adams:
            for group in adam.param_groups:
                group["lr"] = self.lr

    def owned(self) -> Iterator[tuple[Tensor, int, dict[str, Tensor]]]:
        """This rank's run of each flattened parameter: where it starts, its fp32 weights and its moments."""
        return ((share.parameter, share.start, self._adam.state(share)) for share in self._shares)

    @torch.no_grad()
    def resume(self, steps: int, first_step: int) -> None:
        """Call this after filling what `owned` gives. The model's weights then follow from the masters."""
        self.steps, self.first_step = steps, first_step
        self.revision += 1
        for adam in self._adam.adams:
            if isinstance(adam, torch.optim.AdamW):
                for state in adam.state.values():
                    state["step"].fill_(steps)
            else:  # the fused Adams count by group
                for group in adam.param_groups:
                    group["step"] = steps
        self._adam.publish()
        for module in self.modules:
            module.start_param_sync()

    def _gradient_norm(self) -> float:
        """Without Transformer Engine or apex, Megatron's own would wait for the device at each tensor."""
        total = torch.zeros(1, dtype=torch.float64, device=self._mesh.device)
        if self._mesh.device.type == "cpu":  # where torch 2.13's norm is off by 0.05% at ten million elements
            total += sum(float(gradient @ gradient) for gradient in self._in_norm)
        elif self._in_norm:
            total += torch.stack(torch._foreach_norm(self._in_norm)).double().square().sum()
        dist.all_reduce(total, group=self._mesh.device_group)
        return math.sqrt(float(total))


def _is_first_copy(share: Share, name: str, mesh: Mesh) -> bool:
    """A tied embedding stands on two stages, and a parameter that TP does not split on every TP rank."""
    is_split = ".experts." in name or getattr(share.parameter, "tensor_model_parallel", False)
    is_copy = getattr(share.parameter, "shared", False) or getattr(share.parameter, "is_copy", False)
    return not is_copy and (is_split or mesh.at.tp == 0)
