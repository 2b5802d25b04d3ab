"""The parts that the blocks' Megatron modules share, and the interface by which a block builds them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, Generic, TypeVar

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.spec_utils import ModuleSpec
from torch import Tensor

from megarl.batching.attention import AttentionFunction
from megarl.batching.prefix_trees import PrefixTrees
from megarl.batching.recurrence import Recurrence
from megarl.compat.cpu_norm import centred_rms_norm, rms_norm
from megarl.distributed.layout import Layout
from megarl.kernels.selfcheck import FusionCheck
from megarl.models.blocks.base import Block, SoftmaxAttention, implementation
from megarl.models.blocks.rope import Rope
from megarl.models.features import PlacedFeatures
from megarl.models.side_inputs import SideInputs

_Block = TypeVar("_Block", bound=Block)

Fusions = frozenset[str]
"""The names of the fused operations that have passed their start-up check."""


@dataclass(frozen=True)
class MegatronBlock(Generic[_Block]):
    """Builds one block for training. Each block's `megatron.py` has a subclass."""

    block: _Block
    te: bool  # with Transformer Engine's layers
    fusions: Fusions = frozenset()

    @staticmethod
    def of(block: Block, te: bool, fusions: Fusions = frozenset()) -> "MegatronBlock[Any]":
        return implementation(block, "megatron", MegatronBlock)(block, te, fusions)

    def submodules(self) -> dict[str, Any]:
        """Fields of Megatron's `TransformerLayerSubmodules`."""
        return {}

    def settings(self) -> dict[str, Any]:
        """The fields of Megatron's `TransformerConfig` that those modules read."""
        return {}

    def complete(self, layer: Any, number: int) -> None:
        """Adds to the built layer the modules that a spec cannot express in every Megatron version."""

    def fusion_checks(self, layout: Layout, has_cuda_kernels: bool) -> dict[str, FusionCheck]:
        """The block's own fused operations, by name. `has_cuda_kernels` is true on CUDA in bf16."""
        return {}

    @property
    def attends_with_te(self) -> bool:
        """Whether Transformer Engine's attention takes the micro-batches that share no prefix."""
        return False


def stock_layer(te: bool, **options: Any) -> Any:
    """Megatron's own layer spec, from which each block takes its submodules."""
    if te:
        return gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(**options)
    spec = gpt_layer_specs.get_gpt_layer_local_spec(normalization="RMSNorm", **options)
    spec.submodules.input_layernorm = spec.submodules.pre_mlp_layernorm = RMSNorm
    return spec


@dataclass(frozen=True)
class ForcedRoutes:
    """The engine's choices of experts, which the routers follow under `train.replay_routing`."""

    routes: Mapping[int, Tensor]  # [this rank's tokens, active], by the number of each local MoE layer
    uses: Tensor  # [this rank's tokens] how many samples share each token; 0 in padding, which has no routes
    counts: Tensor  # [2] accumulates the choices that the router would not have made, and all choices


@dataclass(kw_only=True)
class PackedTrees(PackedSeqParams):
    """A micro-batch's prefix trees, as Megatron passes them to every layer, also in recomputation."""

    trees: PrefixTrees
    attentions: Mapping[int | None, AttentionFunction]  # by window
    rotations: Mapping[Rope, tuple[Tensor, Tensor]]  # cosines and sines
    ops: ModuleType  # `triton_ops` or `torch_ops`
    recurrences: Mapping[int, Recurrence]  # by the convolution's kernel size
    routes: ForcedRoutes | None  # None if the routers choose for themselves
    features: PlacedFeatures | None  # None without images
    side_inputs: SideInputs = field(default_factory=SideInputs)

    def rotate(self, states: Tensor, rope: Rope | None) -> Tensor:
        """Applies rope by each token's depth in its prefix tree, which Megatron's own rope cannot do."""
        if rope is None:
            return states.contiguous()
        if rope.dimensions == states.shape[2]:
            return Rotate.apply(states, *self.rotations[rope], self.ops)
        rotary, rest = states.split([rope.dimensions, states.shape[2] - rope.dimensions], 2)
        return torch.cat([Rotate.apply(rotary, *self.rotations[rope], self.ops), rest], 2)

    def attend(self, block: SoftmaxAttention, query: Tensor, key: Tensor, value: Tensor, cp: Any) -> Tensor:
        """Applies rope and attends within the trees. Inputs are [tokens / cp, heads, size]."""
        return self.attend_to(block, query, *self.keys_and_values(block, key, value, cp), sinks=None)

    def keys_and_values(
        self, block: SoftmaxAttention, key: Tensor, value: Tensor, cp: Any
    ) -> tuple[Tensor, Tensor]:
        """The rotated keys and the values of all CP ranks."""
        key = self.rotate(key, block.rope)
        if cp.size() > 1:
            key_value = torch.stack([key, value], 1)
            key, value = tensor_parallel.gather_from_sequence_parallel_region(key_value, group=cp).unbind(1)
        return key, value

    def attend_to(
        self, block: SoftmaxAttention, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None
    ) -> Tensor:
        """Rotates the queries, and attends to the result of `keys_and_values`."""
        return self.attentions[block.window](block.scaled(self.rotate(query, block.rope)), key, value, sinks)


class Rotate(torch.autograd.Function):
    """Applies rope. The backward pass rotates the gradient by the opposite angle."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, cos: Tensor, sin: Tensor, ops: ModuleType) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.ops = ops
        return ops.rotate(states, cos, sin, 1.0)

    @staticmethod
    def backward(ctx: Any, d_rotated: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.ops.rotate(d_rotated, *ctx.saved_tensors, -1.0), None, None, None


class RMSNorm(torch.nn.RMSNorm):
    """RMSNorm with its weight marked for sequence parallelism, which Megatron's own wrapper refuses."""

    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float) -> None:
        super().__init__(hidden_size, eps=eps, dtype=config.params_dtype)
        self._centred = config.layernorm_zero_centered_gamma
        self.weight.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]

    def forward(self, states: Tensor) -> Tensor:
        assert self.eps is not None
        return (centred_rms_norm if self._centred else rms_norm)(states, self.weight, self.eps)


class ReplicatedLinear(torch.nn.Module):
    """A linear layer that each TP rank applies to its own tokens. It returns no bias, in Megatron's way."""

    def __init__(self, inputs: int, outputs: int, config: TransformerConfig) -> None:
        super().__init__()
        self.weight = replicated_parameter(config, outputs, inputs)

    def forward(self, hidden: Tensor) -> tuple[Tensor, None]:
        return F.linear(hidden, self.weight), None


def replicated_parameter(config: TransformerConfig, *shape: int) -> Any:
    """A new parameter that is whole on every TP rank."""
    parameter: Any = torch.nn.Parameter(torch.empty(shape, dtype=config.params_dtype))
    parameter.sequence_parallel = config.sequence_parallel  # Megatron then sums its gradient
    return parameter


def summing_gradient(values: Tensor, group: Any = None) -> Tensor:
    """Returns `values` unchanged, and sums their gradient over `group`, by default the TP group."""
    copied = tensor_parallel.copy_to_tensor_model_parallel_region(values, group=group)
    if copied.requires_grad:  # Megatron 0.16.1 drops the sum of a gradient that is not contiguous
        copied.register_hook(Tensor.contiguous)
    return copied


class Mixer(torch.nn.Module):
    """A token-mixing module that replaces Megatron's self-attention, built from its parallel linear layers.

    Megatron's gated and latent attention differ between versions, and its delta net supports neither packed
    sequences nor CP.
    """

    _has_output_bias = False  # `_build` may set it

    def __init__(
        self,
        block: Any,
        fusions: Fusions,
        config: TransformerConfig,
        layer_number: int,
        pg_collection: Any,
        name: str | None = None,  # Megatron 0.21 passes these two
        is_mtp_layer: bool = False,
    ) -> None:
        super().__init__()
        self.config, self._tp, self._cp = config, pg_collection.tp, pg_collection.cp
        self._fusions = fusions
        self.linear_proj = tensor_parallel.RowParallelLinear(
            self._build(block),
            config.hidden_size,
            config=config,
            init_method=config.init_method,
            bias=self._has_output_bias,
            input_is_parallel=True,
            skip_bias_add=True,
        )

    @classmethod
    def submodules(cls, block: Block, fusions: Fusions) -> dict[str, Any]:
        spec = ModuleSpec(cls, params={"block": block, "fusions": fusions})
        return {"input_layernorm": RMSNorm, "self_attention": spec}

    def forward(
        self, hidden: Tensor, packed_seq_params: PackedTrees, **others: None
    ) -> tuple[Tensor, Tensor | None]:
        """`hidden` is [tokens, 1, hidden], under sequence parallelism this rank's tokens only."""
        assert all(value is None for value in others.values()), f"a mixer would ignore one of {list(others)}"
        mixed = self._mix(hidden, packed_seq_params)
        return self.linear_proj(mixed.reshape(len(mixed), 1, -1))

    def _build(self, block: Any) -> int:
        """Builds all modules but the output projection, and returns the width of that projection's input."""
        raise NotImplementedError

    def _mix(self, hidden: Tensor, pack: PackedTrees) -> Tensor:
        """Returns the output projection's input, [tokens, this rank's heads, head size]."""
        raise NotImplementedError

    def _column_parallel(self, inputs: int, outputs: int, bias: bool = False) -> torch.nn.Module:
        config = self.config
        return tensor_parallel.ColumnParallelLinear(
            inputs, outputs, config=config, init_method=config.init_method, bias=bias
        )

    def _parameter(self, *shape: int, split: bool) -> Any:
        """A new parameter: this TP rank's rows if `split`, and otherwise replicated."""
        if not split:
            return replicated_parameter(self.config, *shape)
        parameter = torch.nn.Parameter(torch.empty(shape, dtype=self.config.params_dtype))
        tensor_parallel.set_tensor_model_parallel_attributes(parameter, True, 0, 1)
        return parameter
