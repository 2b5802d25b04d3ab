"""AdamW with its master weights and moments in host memory.

Megatron has an optimizer for this, but it runs only on CUDA, where we could not test it.
"""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from megarl.config import TrainConfig


class HostAdamW:
    """Takes over the update from distributed optimizers, which still shard and reduce the gradients."""

    def __init__(self, parts: Sequence[Any], config: TrainConfig) -> None:
        self._links: list[tuple[Tensor, Tensor, Tensor]] = []  # holder of the gradient, host master, weight
        groups = []
        for part in parts:
            pairs = zip(
                chain(*part.shard_fp32_from_float16_groups), chain(*part.shard_float16_groups), strict=True
            )
            weight_of = dict(pairs)
            for group in part.optimizer.param_groups:
                masters = [shard.detach().to("cpu", copy=True) for shard in group["params"]]
                groups.append({"params": masters, "weight_decay": group["weight_decay"]})
                for shard, master in zip(group["params"], masters, strict=True):
                    master.grad = torch.empty_like(master)
                    self._links.append((shard, master, weight_of.get(shard, shard)))
            for device_master in weight_of:
                device_master.untyped_storage().resize_(0)
        self.masters = {shard: master for shard, master, _ in self._links}
        self.adam = torch.optim.AdamW(groups, config.lr, (config.beta1, config.beta2), config.eps, fused=True)

    @torch.no_grad()
    def step(self) -> None:
        """Updates this rank's shard of the weights. The caller gathers the other ranks'."""
        for shard, master, _ in self._links:
            assert master.grad is not None and shard.grad is not None
            master.grad.copy_(shard.grad)
        self.adam.step()
        self.publish()

    @torch.no_grad()
    def publish(self) -> None:
        for _, master, weight in self._links:
            weight.copy_(master)
