"""Our subclass of Megatron's transformer layer, and the critic's value head."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from megatron.core.tensor_parallel import checkpoint, gather_from_sequence_parallel_region
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.transformer_layer import TransformerLayer, TransformerLayerSubmodules
from torch import Tensor

from megarl.models.architecture import Layer
from megarl.models.blocks.base import Block
from megarl.models.blocks.megatron_base import Fusions, MegatronBlock, PackedTrees, RMSNorm, stock_layer


class TreeLayer(TransformerLayer):
    """A transformer layer with its own shapes, norms after its blocks, forced routes and image features."""

    def __init__(self, config: TransformerConfig, *, settings: Mapping[str, Any], **others: Any) -> None:
        if any(getattr(config, name) != value for name, value in settings.items()):
            config = copy.copy(config)
            vars(config).update(settings)
        super().__init__(config=config, **others)

    def complete(self, layer: Layer, number: int, te: bool, fusions: Fusions, recomputes_mlp: bool) -> None:
        """Adds the modules that Megatron's layer specs cannot express, or express differently by version."""
        self.number = number
        self.third_block: Any = None  # a block after the MLP sets it
        self.output_scale: Tensor | None = None  # a constant, which is loaded with the weights
        for block in layer.blocks:
            if layer.output_norms and not block.follows_mlp:
                self._add_output_norm(block)
            MegatronBlock.of(block, te, fusions).complete(self, number)
        if recomputes_mlp and layer.mlp:
            self.mlp.forward = partial(self._checkpointed_mlp, self.mlp.forward)

    def forward(self, *arguments: Any, packed_seq_params: PackedTrees, **others: Any) -> Any:
        if self.is_moe_layer:
            self.mlp.router.forced = packed_seq_params.routes
        hidden, context = super().forward(*arguments, packed_seq_params=packed_seq_params, **others)
        if self.third_block:
            hidden = hidden + self.third_block(hidden, packed_seq_params)
        if self.output_scale is not None:
            hidden = hidden * self.output_scale.to(hidden.dtype)
        features = packed_seq_params.features
        return features.after_layer(self.number, hidden) if features else hidden, context

    def _add_output_norm(self, block: Block) -> None:
        norm = RMSNorm(self.config, self.config.hidden_size, self.config.layernorm_epsilon)
        self.add_module("attention_output_norm" if block.mixes_tokens else "mlp_output_norm", norm)
        module = self.self_attention if block.mixes_tokens else self.mlp
        module.register_forward_hook(lambda module, inputs, result: (norm(result[0]), None))

    def _checkpointed_mlp(self, forward: Callable[..., Any], hidden: Tensor, **options: Any) -> Any:
        """Makes the MLP or the experts save only their input, and recompute the rest in the backward pass.

        Megatron's own `recompute_modules` would call the router again without the forced routes.
        """
        if not torch.is_grad_enabled():
            return forward(hidden, **options)
        # Other micro-batches may run before this one's backward pass.
        routes = self.mlp.router.forced if self.is_moe_layer else None

        def compute(hidden: Tensor) -> Any:
            if self.is_moe_layer:
                self.mlp.router.forced = routes
            return forward(hidden, **options)

        return checkpoint(compute, False, hidden)


def layer_spec(layer: Layer, te: bool, fusions: Fusions) -> Any:
    """Megatron's layer spec has a slot for attention and one for an MLP. An empty slot is the identity."""
    stock = stock_layer(te)
    parts: dict[str, Any] = {}
    settings: dict[str, Any] = {}
    for block in layer.main_blocks:
        builder = MegatronBlock.of(block, te, fusions)
        residual = "self_attn_bda" if block.mixes_tokens else "mlp_bda"
        parts |= builder.submodules() | {residual: getattr(stock.submodules, residual)}
        settings |= builder.settings()
    submodules = TransformerLayerSubmodules(**parts)
    return replace(stock, module=TreeLayer, submodules=submodules, params={"settings": settings})


class ValueHead(torch.nn.Linear):
    """A critic's or reward model's head. It is replicated on every TP rank, starts at zero, and uses fp32."""

    def __init__(self, config: TransformerConfig, bias: bool) -> None:
        super().__init__(config.hidden_size, 1, bias, dtype=config.params_dtype)
        self._sequence_parallel = config.sequence_parallel
        for parameter in self.parameters():
            torch.nn.init.zeros_(parameter)
            parameter.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]

    def forward(self, hidden: Tensor) -> Tensor:
        """Returns values [tokens] from `hidden` [this rank's tokens, 1, hidden]."""
        values = torch.nn.functional.linear(hidden.float(), *(each.float() for each in self.parameters()))
        if self._sequence_parallel:
            values = gather_from_sequence_parallel_region(values, tensor_parallel_output_grad=False)
        return values.flatten()
