"""The fused operations that a model may use. Each is first compared with plain fp32 on the user's device."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial

import torch
import torch.nn.functional as F
from megatron.core.fusions.fused_bias_swiglu import bias_swiglu_impl
from megatron.core.tensor_parallel import layers as megatron_layers
from megatron.core.transformer.moe import moe_utils
from torch import Tensor

from megarl.batching.attention import Attention, VarlenAttention
from megarl.batching.forest import Forest
from megarl.batching.selfcheck import check_attention, check_delta_rule
from megarl.distributed.layout import Layout
from megarl.distributed.ranks import Mesh
from megarl.errors import failure_of
from megarl.kernels import ops_for
from megarl.kernels.delta_rule import fused_delta_rule
from megarl.kernels.selfcheck import compare_with_fp32, require_close
from megarl.models import experts
from megarl.models.architecture import Architecture
from megarl.models.dispatchers import uses_deepep
from megarl.models.layers import Rotate, te_can_attend

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Fusions:
    swiglu: bool = False
    rope: bool = False
    gradient_accumulation: bool = False  # a weight's gradient is added to the fp32 buffer by its product
    grouped_experts: bool = False  # torch's grouped product; Transformer Engine has its own
    grouped_adapters: bool = False  # the same product for the experts' LoRA factors
    permutation: bool = False  # Transformer Engine's, of tokens to experts
    varlen_attention: bool = False
    delta_rule: bool = False  # flash-linear-attention's
    deepep: bool = False  # its check needs several ranks, and is in `dispatchers.py`


@lru_cache(maxsize=1)
def working_fusions(model: Architecture, dtype: torch.dtype, te: bool, mesh: Mesh) -> Fusions:
    """All ranks call this together. One that fails its check on any rank is off on all, with a warning."""
    working = {}
    for name, problem in fusion_problems(model, mesh.layout, dtype, te, mesh.device).items():
        problem = mesh.first(problem)
        working[name] = problem is None
        if problem and mesh.rank == 0:
            logger.warning(
                f"fused {name.replace('_', ' ')} failed its check, so a slower way is used: {problem}"
            )
    if model.experts:
        working["deepep"] = uses_deepep(model.experts, dtype, working.get("permutation", False), mesh)
    return Fusions(**working)


def fusion_problems(
    model: Architecture, layout: Layout, dtype: torch.dtype, te: bool, device: torch.device
) -> dict[str, str | None]:
    """For each field of `Fusions` that applies, why it cannot be trusted; None if it can."""
    rope = model.attention.rope
    checks: dict[str, Callable[[torch.dtype, torch.device], None]] = {
        "swiglu": _check_swiglu,
        "rope": partial(_check_rope, rope.dimensions if rope else model.attention.head_dim),
        "gradient_accumulation": partial(_check_gradient_accumulation, te),
    }
    if model.experts and te:
        checks["permutation"] = _check_permutation
    elif model.experts:
        sizes = model.hidden, model.experts.width // layout.etp
        checks["grouped_experts"] = partial(_check_grouped, *sizes)
        checks["grouped_adapters"] = partial(_check_grouped_adapters, *sizes)
    if device.type == "cuda" and dtype == torch.bfloat16:
        if not (te and all(map(te_can_attend, model.attentions))):
            checks["varlen_attention"] = partial(
                check_attentions, VarlenAttention, model, layout, share=False
            )
        if net := model.delta_net:
            net = net.part(layout.tp)
            net = net.part(math.gcd(net.key_heads, layout.cp))
            shape = (net.key_heads, net.value_heads, net.key_dim, net.value_dim)
            checks["delta_rule"] = partial(check_delta_rule, fused_delta_rule, shape)
    return {name: failure_of(partial(check, dtype, device)) for name, check in checks.items()}


def check_attentions(
    attention: Callable[[Forest, int | None], Attention],
    model: Architecture,
    layout: Layout,
    dtype: torch.dtype,
    device: torch.device,
    share: bool,
) -> None:
    """With and without a window, as the model has them."""
    for windowed in sorted({block.window is not None for block in model.attentions}):
        shape = model.attention.shape(layout.tp)
        check_attention(attention, shape, dtype, device, share, layout.cp, windowed)


def _check_swiglu(dtype: torch.dtype, device: torch.device) -> None:
    def fused(gate_up: Tensor, weights: Tensor) -> Tensor:
        return torch.cat([bias_swiglu_impl(gate_up, None), experts.fused_swiglu(gate_up, weights.float())])

    def plain(gate_up: Tensor, weights: Tensor) -> Tensor:
        return torch.cat([experts.swiglu(gate_up, each) for each in (torch.ones_like(weights), weights)])

    compare_with_fp32(fused, plain, {"input": (37, 96), "weight": (37, 1)}, dtype, device)


def _check_rope(head_dim: int, dtype: torch.dtype, device: torch.device) -> None:
    angles = torch.arange(37 * head_dim // 2, device=device).float().view(37, 1, -1)
    cos, sin = angles.cos(), angles.sin()

    def fused(states: Tensor) -> Tensor:  # on a view, as Megatron's keys are
        return Rotate.apply(states[..., :head_dim], cos, sin, ops_for(states))

    def plain(states: Tensor) -> Tensor:
        first, second = states[..., :head_dim].chunk(2, -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)

    compare_with_fp32(fused, plain, {"input": (37, 3, 2 * head_dim)}, dtype, device)


def _check_gradient_accumulation(te: bool, dtype: torch.dtype, device: torch.device) -> None:
    inputs, slopes = torch.randn(2, 37, 48, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    total = torch.ones(48, 48, device=device)
    if te:
        from transformer_engine.pytorch import Linear

        linear = Linear(48, 48, bias=False, fuse_wgrad_accumulation=True, params_dtype=dtype, device=device)
        linear.weight.main_grad = total
        with torch.enable_grad():
            linear(inputs.requires_grad_()).backward(slopes)
    else:
        megatron_layers.fused_weight_gradient_mlp_cuda.wgrad_gemm_accum_fp32(inputs, slopes, total)
    require_close("sum", total, 1 + slopes.float().T @ inputs.detach().float(), dtype)


def _check_grouped(hidden: int, width: int, dtype: torch.dtype, device: torch.device) -> None:
    """Small, but as well or badly aligned as the model's, and with an expert that has no tokens."""
    hidden, width, counts = 64 + hidden % 64, 64 + width % 64, torch.tensor([5, 0, 131, 1])
    compare_with_fp32(
        partial(experts.grouped_product, counts=counts),
        partial(experts.product_by_expert, counts=counts),
        {"input": (137, hidden), "weight": (4, width, hidden)},
        dtype,
        device,
    )


def _check_grouped_adapters(hidden: int, width: int, dtype: torch.dtype, device: torch.device) -> None:
    """Likewise, at a rank that needs padding."""
    hidden, width, counts = 64 + hidden % 64, 64 + width % 64, torch.tensor([5, 0, 131, 1])
    compare_with_fp32(
        partial(experts.grouped_low_rank, counts=counts),
        partial(experts.low_rank_by_expert, counts=counts),
        {"input": (137, hidden), "A": (4, 3, hidden), "B": (4, width, 3)},
        dtype,
        device,
    )


def _check_permutation(dtype: torch.dtype, device: torch.device) -> None:
    chosen = (torch.arange(37, device=device)[:, None] + torch.tensor([0, 2], device=device)) % 5
    routes = F.one_hot(chosen, 6).any(1)
    sizes, swap = torch.tensor([[30, 44], [1, 0]], device=device)

    def there_and_back(tokens: Tensor, probs: Tensor, fused: bool) -> Tensor:
        rows, weights, order, *_ = moe_utils.permute(tokens, routes, probs.float(), 2 * 37, fused=fused)
        rows, weights = moe_utils.sort_chunks_by_idxs(rows, sizes, swap, probs=weights, fused=fused)
        rows = (rows * weights[:, None]).to(tokens.dtype)
        rows, _ = moe_utils.sort_chunks_by_idxs(rows, sizes.flip(0), swap, fused=fused)
        return moe_utils.unpermute(rows, order, tokens.shape, routing_map=routes, fused=fused)

    shapes = {"input": (37, 64), "weight": (37, 6)}
    fused, plain = partial(there_and_back, fused=True), partial(there_and_back, fused=False)
    compare_with_fp32(fused, plain, shapes, dtype, device)
