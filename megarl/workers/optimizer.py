"""Wraps a model in Megatron's DDP, and takes AdamW steps with gradient clipping and a rate schedule."""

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
from megarl.workers.adam import DeviceAdamW, HostAdamW, ParameterSlice, owned_slices
from megarl.workers.offload import Offloadable
from megarl.workers.reduction import GradientReduction
from megarl.workers.retry import coupled_settings


def learning_rate(config: TrainConfig, step: int) -> float:
    """The learning rate at `step`, counted from 1. It has no state, so checkpoints store none for it.

    The decay would reach its floor one step after the last, so that no step is wasted.
    """
    if step <= config.warmup_steps:
        return config.lr * step / config.warmup_steps
    progress = (step - 1 - config.warmup_steps) / (config.steps - config.warmup_steps)
    remaining = {"constant": 1, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    total_decay = 1 - config.final_lr_ratio
    return config.lr * (1 - total_decay * (1 - remaining[config.schedule]))


def wrap_in_ddp(stages: Sequence[Stage], config: TrainConfig) -> list[Any]:
    """Moves the parameters into DDP's flat buffers. Their values are lost, so load them afterwards."""
    parameters = [p for stage in stages for p in stage.parameters() if p.requires_grad]
    for parameter in parameters:
        # Free the weights first, or they would be on the device twice while DDP allocates its buffers.
        parameter.data = parameter.new_zeros(()).expand_as(parameter)
    return_to_driver(parameters[0].device)
    transformer, overlaps = stages[0].config, config.overlap_grad_reduce
    ddp = DistributedDataParallelConfig(
        grad_reduce_in_fp32=True, use_distributed_optimizer=True, overlap_grad_reduce=overlaps
    )
    modules = [DistributedDataParallel(transformer, ddp, stage) for stage in stages]
    if overlaps:
        no_sync = [module.no_sync for module in modules]
        transformer.no_sync_func = no_sync if len(no_sync) > 1 else no_sync[0]
    # With no token count, Megatron only sums the gradients: the loss is already normalised.
    transformer.finalize_model_grads_func = lambda model, _, **rest: finalize_model_grads(model, None, **rest)
    return modules


class Optimizer:
    """AdamW with its state sharded over DP. It clips gradients, and skips those that are not finite."""

    def __init__(self, modules: Sequence[Any], config: TrainConfig, mesh: Mesh) -> None:
        self.modules, self._config, self._mesh = modules, config, mesh
        self.steps = self._skipped_in_a_row = 0
        self.revision = 0  # goes up whenever the weights change
        self.first_step = 1  # the run's step of the first update, from which the schedule counts
        self.lr = config.lr
        # Blocks while something, such as a checkpoint's writer, still reads the master weights and moments.
        self.wait_for_readers: Callable[[], object] = lambda: None
        self._slices = list(owned_slices(modules))
        names = {p: name for module in modules for name, p in module.named_parameters() if p.requires_grad}
        self._norm_gradients = [
            piece.gradient for piece in self._slices if _is_first_copy(piece, names[piece.parameter], mesh)
        ]
        on_host = config.optimizer_offload
        self._adam = HostAdamW(modules, self._slices, config) if on_host else DeviceAdamW(modules, config)
        self.gradient_memory = Offloadable(lambda: (parameter.main_grad for parameter in names), keep=False)
        self.state_memory = Offloadable(self._adam.device_tensors)
        self.reduction = None if coupled_settings(mesh.layout) else GradientReduction(modules[0])

    def allocate_state(self) -> None:
        """Allocates Adam's moments as zeros, which it would otherwise do only in its first step."""
        for piece in self._slices:
            self._adam.state(piece)

    def zero_gradients(self) -> None:
        if self.reduction:
            self.reduction.reset()
        for module in self.modules:
            module.zero_grad_buffer()

    @torch.no_grad()
    def step(self) -> float:
        """Updates the weights, unless the gradient is not finite. Returns its norm before clipping."""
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
        self.revision += 1  # first, so that a step that fails half-way counts as a change
        if 0 < self._config.max_grad_norm < norm and self._slices:
            gradients = [piece.gradient for piece in self._slices]
            torch._foreach_mul_(gradients, self._config.max_grad_norm / (norm + 1e-6))
        self._adam.step()
        return norm

    def schedule(self, step: int) -> None:
        """Sets the learning rate for a step of the run. The warm-up begins with the first update."""
        if self.steps == self._skipped_in_a_row == 0:
            self.first_step = step
        idle = self.first_step - 1  # steps before the first update
        self.lr = learning_rate(replace(self._config, steps=self._config.steps - idle), step - idle)
        for adam in self._adam.adams:
            for group in adam.param_groups:
                group["lr"] = self.lr

    def owned(self) -> Iterator[tuple[Tensor, int, dict[str, Tensor]]]:
        """Yields each parameter, the start of this rank's slice, and its master weights and moments."""
        return ((piece.parameter, piece.start, self._adam.state(piece)) for piece in self._slices)

    @torch.no_grad()
    def resume(self, steps: int, first_step: int) -> None:
        """Sets the step counts and the model's weights, after a checkpoint was loaded into `owned()`."""
        self.steps, self.first_step = steps, first_step
        self.revision += 1
        for adam in self._adam.adams:
            if isinstance(adam, torch.optim.AdamW):
                for state in adam.state.values():
                    state["step"].fill_(steps)
            else:  # Transformer Engine's and apex's Adam count steps by group
                for group in adam.param_groups:
                    group["step"] = steps
        self._adam.copy_masters_to_model()
        for module in self.modules:
            module.start_param_sync()

    def _gradient_norm(self) -> float:
        """The global norm. Without Transformer Engine or apex, Megatron's would sync at each tensor."""
        total = torch.zeros(1, dtype=torch.float64, device=self._mesh.device)
        if self._mesh.device.type == "cpu":  # where torch 2.13's norm is off by 0.05% at ten million elements
            total += sum(float(gradient @ gradient) for gradient in self._norm_gradients)
        elif self._norm_gradients:
            total += torch.stack(torch._foreach_norm(self._norm_gradients)).double().square().sum()
        dist.all_reduce(total, group=self._mesh.device_group)
        return math.sqrt(float(total))


def _is_first_copy(piece: ParameterSlice, name: str, mesh: Mesh) -> bool:
    """Whether the slice counts in the gradient norm, which must count a replicated parameter once.

    A tied embedding is on two pipeline stages, and a parameter that TP does not split is on every TP rank.
    """
    is_split = ".experts." in name or getattr(piece.parameter, "tensor_model_parallel", False)
    is_copy = getattr(piece.parameter, "shared", False) or getattr(piece.parameter, "is_copy", False)
    return not is_copy and (is_split or mesh.at.tp == 0)
