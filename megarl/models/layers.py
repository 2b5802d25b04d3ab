"""Our subclass of Megatron's transformer layer, and the critic's value head."""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from megatron.core.tensor_parallel import checkpoint, gather_from_sequence_parallel_region
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.transformer_layer import TransformerLayer
from torch import Tensor

from megarl.models.blocks.base import Block
from megarl.models.blocks.megatron_base import ForcedRoutes, PackedTrees, RMSNorm


class TreeLayer(TransformerLayer):
    """A transformer layer with its own shapes, optional norms after its blocks, and forced expert routes."""

    def __init__(self, config: TransformerConfig, *, settings: Mapping[str, Any], **others: Any) -> None:
        if any(getattr(config, name) != value for name, value in settings.items()):
            config = copy.copy(config)
            vars(config).update(settings)
        super().__init__(config=config, **others)
        self._routes: ForcedRoutes | None = None  # during a forward pass

    def add_output_norm(self, block: Block) -> None:
        norm = RMSNorm(self.config, self.config.hidden_size, self.config.layernorm_epsilon)
        self.add_module("attention_output_norm" if block.mixes_tokens else "mlp_output_norm", norm)
        module = self.self_attention if block.mixes_tokens else self.mlp
        module.register_forward_hook(lambda module, inputs, result: (norm(result[0]), None))

    def recompute_mlp_in_backward(self) -> None:
        """Makes the MLP or the experts save only their input, and recompute the rest in the backward pass.

        Megatron's own `recompute_modules` would call the router again without the forced routes.
        """
        self.mlp.forward = partial(self._checkpointed_mlp, self.mlp.forward)

    def forward(self, *arguments: Any, packed_seq_params: PackedTrees, **others: Any) -> Any:
        self._routes = packed_seq_params.routes
        self._force_routes(self._routes)
        try:
            return super().forward(*arguments, packed_seq_params=packed_seq_params, **others)
        finally:
            self._routes = None

    def _force_routes(self, routes: ForcedRoutes | None) -> None:
        if self.is_moe_layer:
            self.mlp.router.force_routes(routes)

    def _checkpointed_mlp(self, forward: Callable[..., Any], hidden: Tensor, **options: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(hidden, **options)
        routes = self._routes  # other micro-batches may run before this one's backward pass

        def compute(hidden: Tensor) -> Any:
            self._force_routes(routes)
            return forward(hidden, **options)

        return checkpoint(compute, False, hidden)


class ValueHead(torch.nn.Linear):
    """The critic's head. It is replicated on every TP rank, starts at zero, and computes in fp32."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__(config.hidden_size, 1, dtype=config.params_dtype)
        self._sequence_parallel = config.sequence_parallel
        for parameter in self.parameters():
            torch.nn.init.zeros_(parameter)
            parameter.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]

    def forward(self, hidden: Tensor) -> Tensor:
        """Returns values [tokens] from `hidden` [this rank's tokens, 1, hidden]."""
        values = torch.nn.functional.linear(hidden.float(), self.weight.float(), self.bias.float())
        if self._sequence_parallel:
            values = gather_from_sequence_parallel_region(values, tensor_parallel_output_grad=False)
        return values.flatten()
