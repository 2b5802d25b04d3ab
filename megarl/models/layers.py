"""The modules that we put into Megatron's transformer layer."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

import torch
from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.tensor_parallel import checkpoint, gather_from_sequence_parallel_region
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.transformer_layer import TransformerLayer
from torch import Tensor

from megarl.batching.forest import Forest
from megarl.batching.recurrence import Recurrence
from megarl.compat.cpu_norm import centred_rms_norm, rms_norm
from megarl.kernels.delta_rule import DeltaRule
from megarl.models.architecture import SoftmaxAttention
from megarl.models.blocks.attention import Attention
from megarl.models.blocks.rope import Rope
from megarl.models.router import Replay


def stock_layer(te: bool, **options: Any) -> Any:
    """Megatron's own spec of a layer, from which each block takes its part."""
    if te:
        return gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(**options)
    spec = gpt_layer_specs.get_gpt_layer_local_spec(normalization="RMSNorm", **options)
    spec.submodules.input_layernorm = spec.submodules.pre_mlp_layernorm = RMSNorm
    return spec


@dataclass(kw_only=True)
class PackedForest(PackedSeqParams):
    """Megatron hands this object to every layer, also when it recomputes the layer."""

    forest: Forest
    attend: Mapping[int | None, Callable[[Tensor, Tensor, Tensor], Tensor]]  # by window
    rotations: Mapping[Rope, tuple[Tensor, Tensor]]  # cosines and sines
    ops: ModuleType  # `triton_ops` or `torch_ops`
    recurrence: Recurrence | None  # if the model has delta nets
    delta_rule: DeltaRule
    replay: Replay | None  # if the routers are to follow the forest's routes

    def rotate(self, states: Tensor, rope: Rope | None) -> Tensor:
        """Rotary embedding by each token's depth in the forest, which Megatron's own cannot do."""
        if rope is None:
            return states.contiguous()
        if rope.dimensions == states.shape[2]:
            return Rotate.apply(states, *self.rotations[rope], self.ops)
        turned, rest = states.split([rope.dimensions, states.shape[2] - rope.dimensions], 2)
        return torch.cat([Rotate.apply(turned, *self.rotations[rope], self.ops), rest], 2)


class ForestLayer(TransformerLayer):
    """Megatron's layer tells only its attention of the pack, and has no norms after its blocks."""

    def add_output_norms(self) -> None:
        config = self.config
        self.attention_output_norm = RMSNorm(config, config.hidden_size, config.layernorm_epsilon)
        self.mlp_output_norm = RMSNorm(config, config.hidden_size, config.layernorm_epsilon)
        self.self_attention.register_forward_hook(partial(_normalise_output, self.attention_output_norm))
        self.mlp.register_forward_hook(partial(_normalise_output, self.mlp_output_norm))

    def recompute_mlp_in_backward(self) -> None:
        """The MLP or the experts then keep only their input.

        Megatron's own `recompute_modules` would call the router again without the routes that it followed.
        """
        self.mlp.forward = partial(self._checkpointed_mlp, self.mlp.forward)

    def forward(self, *arguments: Any, packed_seq_params: PackedForest, **others: Any) -> Any:
        self._replay = packed_seq_params.replay
        self._follow(self._replay)
        try:
            return super().forward(*arguments, packed_seq_params=packed_seq_params, **others)
        finally:
            self._replay = None

    def _follow(self, replay: Replay | None) -> None:
        if self.is_moe_layer:
            self.mlp.router.follow(replay)

    def _checkpointed_mlp(self, forward: Callable[..., Any], hidden: Tensor, **options: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(hidden, **options)
        replay = self._replay  # other micro-batches may pass before this one's backward pass

        def compute(hidden: Tensor) -> Any:
            self._follow(replay)
            return forward(hidden, **options)

        return checkpoint(compute, False, hidden)


def _normalise_output(
    norm: "RMSNorm", block: Any, inputs: Any, result: tuple[Tensor, None]
) -> tuple[Tensor, None]:
    return norm(result[0]), None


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

    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float) -> None:
        super().__init__(hidden_size, eps=eps, dtype=config.params_dtype)
        self._centred = config.layernorm_zero_centered_gamma
        self.weight.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]

    def forward(self, states: Tensor) -> Tensor:
        assert self.eps is not None
        return (centred_rms_norm if self._centred else rms_norm)(states, self.weight, self.eps)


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


def te_can_attend(block: SoftmaxAttention) -> bool:
    """Megatron's wrapper of Transformer Engine's attention takes one window and shape for all layers."""
    return isinstance(block, Attention) and not block.gated and block.window is None


class CoreAttention(torch.nn.Module):
    """Megatron's local attention takes neither packs nor context parallelism, and neither takes a forest.

    It names every argument that Megatron passes, so one that it would ignore is an error.
    """

    def __init__(
        self,
        block: SoftmaxAttention,
        te: bool,
        *,
        config: TransformerConfig,
        layer_number: int,
        attn_mask_type: AttnMaskType,
        attention_type: str,
        cp_comm_type: str | None,
        softmax_scale: float | None,
        pg_collection: Any,
    ) -> None:
        super().__init__()
        assert attention_type == "self" and softmax_scale is None and config.window_size is None
        self._block, self._cp_group = block, pg_collection.cp
        self.fused = None  # Transformer Engine's, for packs without shared prefixes
        if te:
            from megatron.core.extensions.transformer_engine import TEDotProductAttention

            self.fused = TEDotProductAttention(
                config=config,
                layer_number=layer_number,
                attn_mask_type=attn_mask_type,
                attention_type=attention_type,
                cp_comm_type=cp_comm_type,
                pg_collection=pg_collection,
            )

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: None,
        *,
        attn_mask_type: AttnMaskType,
        attention_bias: None,
        packed_seq_params: PackedForest,
    ) -> Tensor:
        """All are [tokens, heads / tp, head_dim]."""
        assert mask is None and attention_bias is None and attn_mask_type == AttnMaskType.causal
        block, pack = self._block, packed_seq_params
        if self.fused and not pack.forest.branched:
            query, key = block.scaled(pack.rotate(query, block.rope)), pack.rotate(key, block.rope)
            return self.fused(
                query, key, value.contiguous(), None, attn_mask_type=attn_mask_type, packed_seq_params=pack
            )
        return attend_in_forest(block, query, key, value, pack, self._cp_group).flatten(1)


def attend_in_forest(
    block: SoftmaxAttention, query: Tensor, key: Tensor, value: Tensor, pack: PackedForest, cp_group: Any
) -> Tensor:
    """All are [this CP rank's tokens, heads, head_dim], before rope."""
    query, key = block.scaled(pack.rotate(query, block.rope)), pack.rotate(key, block.rope)
    if cp_group.size() > 1:
        key, value = gather_from_sequence_parallel_region(
            torch.stack([key, value], 1), group=cp_group
        ).unbind(1)
    return pack.attend[block.window](query, key, value)
