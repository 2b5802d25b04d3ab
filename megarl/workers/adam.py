"""AdamW on this rank's share of the parameters: Megatron's on the device, or ours in host memory."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from torch import Tensor

from megarl.config.train import TrainConfig

_MOMENTS = ("exp_avg", "exp_avg_sq")


@dataclass(frozen=True, eq=False)
class Share:
    """The elements of a flattened parameter whose summed gradient this DP rank gets, and which it updates."""

    parameter: Any
    start: int
    weight: Tensor
    gradient: Tensor


def owned_shares(modules: Sequence[Any]) -> Iterator[Share]:
    """Megatron's DDP gives each rank an equal part of every bucket, wherever that cuts a parameter."""
    for module in modules:
        for buffer in (*module.buffers, *module.expert_parallel_buffers):
            group = buffer.data_parallel_group
            for bucket in buffer.buckets:
                own = bucket.grad_data.chunk(group.size())[group.rank()]
                for parameter in bucket.params_list:
                    offset = own.storage_offset() - parameter.main_grad.storage_offset()
                    part = slice(max(offset, 0), min(offset + len(own), parameter.numel()))
                    if part.start < part.stop:
                        weight, gradient = parameter.detach().view(-1), parameter.main_grad.view(-1)
                        yield Share(parameter, part.start, weight[part], gradient[part])


class DeviceAdamW:
    """Megatron picks Transformer Engine's or apex's fused Adam where one imports, else torch's."""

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
            use_gloo_process_groups=False,
        )
        self._has_masters = transformer.bf16  # in fp32 the model's weights are the masters
        self._parts = [part for part in self._megatron.chained_optimizers if part.optimizer]
        self.adams = [part.optimizer for part in self._parts]
        for adam in self.adams:
            for group in adam.param_groups:
                group["weight_decay"] = config.weight_decay * group["wd_mult"]  # a scheduler's job there
                if isinstance(adam, torch.optim.AdamW):
                    group["fused"] = True

    def step(self) -> None:
        self._megatron.prepare_grads()
        self._megatron.step_with_ready_grads()

    def state(self, share: Share) -> dict[str, Tensor]:
        part = next(part for part in self._parts if share.parameter in part.model_param_group_index_map)
        assert part._get_model_param_range_map(share.parameter)["param"].start == share.start
        group, place = part.model_param_group_index_map[share.parameter]
        return _state_of(part.optimizer, part.optimizer.param_groups[group]["params"][place])

    def publish(self) -> None:
        """Sets this rank's share of the weights from the masters."""
        for part in self._parts:
            part._copy_main_params_to_model_params()

    def on_device(self) -> Iterator[Tensor]:
        for adam in self.adams:
            for group in adam.param_groups if self._has_masters else ():
                yield from group["params"]
            for state in adam.state.values():
                yield from (state[name] for name in _MOMENTS if name in state)


class HostAdamW:
    """No master weight or moment is ever on the device.

    Megatron has an optimizer for this, but it runs only on CUDA, where we could not test it.
    """

    def __init__(self, modules: Sequence[Any], shares: Sequence[Share], config: TrainConfig) -> None:
        self._modules = modules
        self._masters = {share: share.weight.to("cpu", copy=True).float() for share in shares}
        for master in self._masters.values():
            master.grad = torch.empty_like(master)
        matrices = [master for share, master in self._masters.items() if share.parameter.dim() > 1]
        others = [master for share, master in self._masters.items() if share.parameter.dim() == 1]
        groups: list[dict[str, Any]] = [
            {"params": matrices, "weight_decay": config.weight_decay},
            {"params": others, "weight_decay": 0.0},
        ]
        self.adams = [
            torch.optim.AdamW(groups, config.lr, (config.beta1, config.beta2), config.eps, fused=True)
        ]

    def step(self) -> None:
        for share, master in self._masters.items():
            assert master.grad is not None
            master.grad.copy_(share.gradient)
        self.adams[0].step()
        self.publish()
        for module in self._modules:
            module.start_param_sync()

    def state(self, share: Share) -> dict[str, Tensor]:
        return _state_of(self.adams[0], self._masters[share])

    def publish(self) -> None:
        for share, master in self._masters.items():
            share.weight.copy_(master)

    def on_device(self) -> Iterator[Tensor]:
        return iter(())


def _state_of(adam: Any, master: Tensor) -> dict[str, Tensor]:
    """The fp32 weights and the moments."""
    state = adam.state[master]
    if not state:  # Adam would make these in its first step
        state |= {name: torch.zeros_like(master) for name in _MOMENTS}
        if isinstance(adam, torch.optim.AdamW):
            state["step"] = master.new_zeros(())
    return {"weight": master} | {name: state[name] for name in _MOMENTS}
