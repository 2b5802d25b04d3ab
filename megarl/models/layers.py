"""The modules that we put into Megatron's transformer layer."""

from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from megarl.compat.cpu_norm import rms_norm


@dataclass(kw_only=True)
class PackedForest(PackedSeqParams):
    """Megatron hands this object to every layer's attention, also when it recomputes the layer."""

    attend: Callable[[Tensor, Tensor, Tensor], Tensor]
    branched: bool
    cos: Tensor  # [tokens, 1, head_dim / 2], in fp32
    sin: Tensor
    ops: ModuleType  # `triton_ops` or `torch_ops`

    def rotate(self, states: Tensor) -> Tensor:
        """Rotary embedding by each token's depth in the forest, which Megatron's own cannot do."""
        return Rotate.apply(states, self.cos, self.sin, self.ops)


class Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, cos: Tensor, sin: Tensor, ops: ModuleType) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.ops = ops
        return ops.rotate(states, cos, sin, 1.0)

    @staticmethod
    def backward(ctx: Any, d_rotated: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.ops.rotate(d_rotated, *ctx.saved_tensors, -1.0), None, None, None


class RMSNorm(torch.nn.RMSNorm):
    """Megatron's wrapper of this norm refuses sequence parallelism, which needs only a mark on the weight."""

    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float, **unused: Any) -> None:
        super().__init__(hidden_size, eps=eps, dtype=config.params_dtype)
        self.weight.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]

    def forward(self, states: Tensor) -> Tensor:
        assert self.eps is not None
        return rms_norm(states, self.weight, self.eps)


class ValueHead(torch.nn.Linear):
    """Whole on every TP rank, like a norm. It starts at zero, and computes in fp32."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__(config.hidden_size, 1, dtype=config.params_dtype)
        self._sequence_parallel = config.sequence_parallel
        for parameter in self.parameters():
            torch.nn.init.zeros_(parameter)
            parameter.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]

    def forward(self, hidden: Tensor) -> Tensor:
        """[tokens] from [this rank's tokens, 1, hidden]."""
        values = torch.nn.functional.linear(hidden.float(), self.weight.float(), self.bias.float())
        if self._sequence_parallel:
            values = gather_from_sequence_parallel_region(values, tensor_parallel_output_grad=False)
        return values.flatten()


class CoreAttention(torch.nn.Module):
    """Megatron's local attention takes neither packed sequences nor context parallelism."""

    def __init__(self, pg_collection: Any, **unused: Any) -> None:
        super().__init__()
        self._cp_group = pg_collection.cp

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        *mask: Any,
        packed_seq_params: PackedForest,
        **unused: Any,
    ) -> Tensor:
        """All are [tokens, heads / tp, head_dim]."""
        query, key = packed_seq_params.rotate(query), packed_seq_params.rotate(key)
        if self._cp_group.size() > 1:
            both = gather_from_sequence_parallel_region(torch.stack([key, value], 1), group=self._cp_group)
            key, value = both.unbind(1)
        return packed_seq_params.attend(query, key, value)


class FusedCoreAttention(torch.nn.Module):
    """Transformer Engine's attention, which takes only packs without shared prefixes."""

    def __init__(self, **arguments: Any) -> None:
        from megatron.core.extensions.transformer_engine import TEDotProductAttention

        super().__init__()
        self.fused = TEDotProductAttention(**arguments)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        *mask: Any,
        packed_seq_params: PackedForest,
        **rest: Any,
    ) -> Any:
        query, key = packed_seq_params.rotate(query), packed_seq_params.rotate(key)
        if packed_seq_params.branched:
            return packed_seq_params.attend(query, key, value).flatten(1)
        return self.fused(query, key, value.contiguous(), *mask, packed_seq_params=packed_seq_params, **rest)
