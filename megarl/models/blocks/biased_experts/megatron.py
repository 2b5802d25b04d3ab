"""gpt-oss's experts in training."""

import torch
import torch.nn.functional as F
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from megarl.models.blocks.biased_experts import BiasedExperts
from megarl.models.blocks.experts import Experts
from megarl.models.blocks.experts.megatron import MegatronExperts, Router
from megarl.models.blocks.experts.stacked import StackedExperts, new_stack
from megarl.models.blocks.megatron_base import replicated_parameter


class BiasedRouter(Router):
    """A router with a learnt bias on its logits."""

    def __init__(self, block: Experts, layer: int, config: TransformerConfig) -> None:
        super().__init__(block, layer, config)
        self.bias = replicated_parameter(config, block.count)

    def _logits(self, hidden: Tensor) -> Tensor:
        return super()._logits(hidden) + self.bias


class BiasedStack(StackedExperts):
    """Experts with biases. The ETP ranks' outputs are summed, so each adds a part of the last bias."""

    def build(self, block: Experts) -> None:
        assert isinstance(block, BiasedExperts)
        super().build(block)
        self._block = block
        self.gate_up_bias = new_stack(self.gate_up.shape[:2], 1, self._config)
        self.down_bias = new_stack((self._count, block.hidden // self._etp.size()), 1, self._config)
        for bias in (self.gate_up_bias, self.down_bias):
            vars(bias)["is_bias"] = True  # for the optimizer, which gives it no weight decay

    def forward(self, hidden: Tensor, counts: Tensor, weights: Tensor) -> tuple[Tensor, None]:
        # A matmul picks each row's bias. With indexing, its gradient would be summed in bf16.
        repeats = counts.to(hidden.device, non_blocking=True)
        owners = torch.eye(self._count, dtype=hidden.dtype, device=hidden.device)
        owners = owners.repeat_interleave(repeats, 0, output_size=len(hidden))
        gate_up = torch.addmm(self._project(hidden, "gate_up", counts), owners, self.gate_up_bias)
        activated = (self._block.activate(gate_up) * weights[:, None]).to(hidden.dtype)
        part, before = self.down_bias.shape[1], self._etp.rank()
        bias = F.pad(self.down_bias, (before * part, (self._etp.size() - 1 - before) * part))
        weighted_owners = (owners * weights[:, None]).to(hidden.dtype)
        return torch.addmm(self._project(activated, "down", counts), weighted_owners, bias), None


class MegatronBiasedExperts(MegatronExperts):
    """Builds Megatron's MoE layer around the two modules above."""

    experts_type = BiasedStack

    def _router(self, number: int, config: TransformerConfig) -> Router:
        return BiasedRouter(self.block, number, config)
