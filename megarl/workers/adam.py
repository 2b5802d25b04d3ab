"""AdamW on this rank's optimizer shard: Megatron's on the device, or ours in host memory."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer.optimizer_config import ParamKey, ParamPredicate
from torch import Tensor

from megarl.config.train import TrainConfig

_MOMENTS = ("exp_avg", "exp_avg_sq")


@dataclass(frozen=True, eq=False)
class ParameterSlice:
    """The slice of a flattened parameter that this DP rank receives the gradient of, and updates."""

    parameter: Any
    start: int
    weight: Tensor
    gradient: Tensor


def owned_slices(modules: Sequence[Any]) -> Iterator[ParameterSlice]:
    """Yields this rank's slices. Megatron's DDP splits each bucket evenly, even within a parameter."""
    for module in modules:
        for buffer in (*module.buffers, *module.expert_parallel_buffers):
            group = buffer.data_parallel_group
            for bucket in buffer.buckets:
                local = bucket.grad_data.chunk(group.size())[group.rank()]
                for parameter in bucket.params_list:
                    offset = local.storage_offset() - parameter.main_grad.storage_offset()
                    part = slice(max(offset, 0), min(offset + len(local), parameter.numel()))
                    if part.start < part.stop:
                        weight, gradient = parameter.detach().view(-1), parameter.main_grad.view(-1)
                        yield ParameterSlice(parameter, part.start, weight[part], gradient[part])


def _is_undecayed(parameter: torch.Tensor) -> bool:
    """Weight decay leaves out norms and biases. Experts' stacked biases are marked, as they are matrices."""
    return parameter.dim() == 1 or getattr(parameter, "is_bias", False)


class DeviceAdamW:
    """Megatron's distributed optimizer, with Transformer Engine's or apex's fused Adam, or else torch's."""

    def __init__(self, modules: Sequence[Any], config: TrainConfig) -> None:
        transformer = modules[0].config
        self._megatron = get_megatron_optimizer(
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
            list(modules),
            config_overrides={
                ParamKey(predicate=ParamPredicate("undecayed", _is_undecayed)): {"wd_mult": 0.0}
            },
            use_gloo_process_groups=False,
        )
        self._has_masters = transformer.bf16  # in fp32 the model's weights are the master weights
        self._parts = [part for part in self._megatron.chained_optimizers if part.optimizer]
        self.adams = [part.optimizer for part in self._parts]
        for adam in self.adams:
            for group in adam.param_groups:
                group["weight_decay"] = config.weight_decay * group["wd_mult"]  # as its scheduler would
                if isinstance(adam, torch.optim.AdamW):
                    group["fused"] = True

    def step(self) -> None:
        self._megatron.prepare_grads()
        self._megatron.step_with_ready_grads()

    def state(self, piece: ParameterSlice) -> dict[str, Tensor]:
        part = next(part for part in self._parts if piece.parameter in part.model_param_group_index_map)
        assert part._get_model_param_range_map(piece.parameter)["param"].start == piece.start
        group, index = part.model_param_group_index_map[piece.parameter]
        return _state_of(part.optimizer, part.optimizer.param_groups[group]["params"][index])

    def copy_masters_to_model(self) -> None:
        for part in self._parts:
            part._copy_main_params_to_model_params()

    def device_tensors(self) -> Iterator[Tensor]:
        for adam in self.adams:
            if self._has_masters:
                yield from (master for group in adam.param_groups for master in group["params"])
            for state in adam.state.values():
                yield from (state[name] for name in _MOMENTS if name in state)


class HostAdamW:
    """AdamW on the CPU, for `train.optimizer_offload`. No master weight or moment is ever on the device.

    Megatron has an optimizer for this, but it runs only on CUDA, where we could not test it.
    """

    def __init__(self, modules: Sequence[Any], pieces: Sequence[ParameterSlice], config: TrainConfig) -> None:
        self._modules = modules
        self._masters = {piece: piece.weight.to("cpu", copy=True).float() for piece in pieces}
        for master in self._masters.values():
            master.grad = torch.empty_like(master)
        matrices = [master for piece, master in self._masters.items() if not _is_undecayed(piece.parameter)]
        others = [master for piece, master in self._masters.items() if _is_undecayed(piece.parameter)]
        groups: list[dict[str, Any]] = [
            {"params": matrices, "weight_decay": config.weight_decay},
            {"params": others, "weight_decay": 0.0},
        ]
        betas = (config.beta1, config.beta2)
        self.adams = [torch.optim.AdamW(groups, config.lr, betas, config.eps, fused=True)]

    def step(self) -> None:
        for piece, master in self._masters.items():
            assert master.grad is not None
            master.grad.copy_(piece.gradient)
        self.adams[0].step()
        self.copy_masters_to_model()
        for module in self._modules:
            module.start_param_sync()

    def state(self, piece: ParameterSlice) -> dict[str, Tensor]:
        return _state_of(self.adams[0], self._masters[piece])

    def copy_masters_to_model(self) -> None:
        for piece, master in self._masters.items():
            piece.weight.copy_(master)

    def device_tensors(self) -> Iterator[Tensor]:
        return iter(())


def _state_of(adam: Any, master: Tensor) -> dict[str, Tensor]:
    """The fp32 master weights and Adam's moments, which are allocated here if need be."""
    state = adam.state[master]
    if not state:  # Adam would allocate these only in its first step
        state |= {name: torch.zeros_like(master) for name in _MOMENTS}
        if isinstance(adam, torch.optim.AdamW):
            state["step"] = master.new_zeros(())
    return {"weight": master} | {name: state[name] for name in _MOMENTS}
