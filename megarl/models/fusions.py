"""Start-up checks of the fused operations. Each is compared with plain fp32 PyTorch on the user's device."""

import logging
from collections.abc import Callable
from functools import lru_cache, partial

import torch
from megatron.core.fusions.fused_bias_swiglu import bias_swiglu_impl
from megatron.core.tensor_parallel import layers as megatron_layers
from torch import Tensor

from megarl.batching.attention import AttentionFunction, TreeAttention, VarlenAttention
from megarl.batching.prefix_trees import PrefixTrees
from megarl.batching.selfcheck import check_attention
from megarl.distributed.layout import Layout
from megarl.distributed.ranks import Mesh
from megarl.errors import RunError, failure_of
from megarl.kernels import ops_for
from megarl.kernels.selfcheck import FusionCheck, compare_with_fp32, require_close
from megarl.models.architecture import Architecture
from megarl.models.blocks.experts import stacked
from megarl.models.blocks.experts.dispatchers import uses_deepep
from megarl.models.blocks.megatron_base import Fusions, MegatronBlock, Rotate
from megarl.models.blocks.mlp import Activation

logger = logging.getLogger(__name__)


@lru_cache(maxsize=1)
def working_fusions(model: Architecture, dtype: torch.dtype, te: bool, mesh: Mesh) -> Fusions:
    """The fusions that pass their checks on every rank. Warns of the others. All ranks must call this."""
    working = set()
    for name, problem in fusion_problems(model, mesh.layout, dtype, te, mesh.device).items():
        if not (problem := mesh.first(problem)):
            working.add(name)
        elif mesh.rank == 0:
            operation = name.replace("_", " ")
            logger.warning(f"fused {operation} failed its check, so a slower way is used: {problem}")
    if mesh.device.type == "cuda" and any(block.sinks for block in model.attentions):
        # The local engine and the slower way both rest on this kernel, and nothing lies behind it.
        check = partial(check_attentions, TreeAttention, model, mesh.layout, dtype, mesh.device, share=False)
        if problem := mesh.first(failure_of(check)):
            raise RunError(f"attention with sinks does not work with this torch: {problem}")
    if model.experts and uses_deepep(model.experts, dtype, "permutation" in working, mesh):
        working.add("deepep")
    return frozenset(working)


def fusion_problems(
    model: Architecture, layout: Layout, dtype: torch.dtype, te: bool, device: torch.device
) -> dict[str, str | None]:
    """Maps each fusion that the model could use to the reason that its check failed, or to None."""
    checks: list[tuple[str, FusionCheck]] = [
        ("swiglu", _check_swiglu),
        ("gradient_accumulation", partial(_check_gradient_accumulation, te)),
    ]
    sizes = sorted({block.rope.dimensions for block in model.attentions if block.rope})
    checks += [("rope", partial(_check_rope, size)) for size in sizes]
    has_cuda_kernels = device.type == "cuda" and dtype == torch.bfloat16
    for block in model.blocks:
        checks += MegatronBlock.of(block, te).fusion_checks(layout, has_cuda_kernels).items()
    only_te_attention = all(MegatronBlock.of(block, te).attends_with_te for block in model.attentions)
    if has_cuda_kernels and not only_te_attention:
        check_varlen = partial(check_attentions, VarlenAttention, model, layout, share=False)
        checks.append(("varlen_attention", check_varlen))
    problems: dict[str, str | None] = {}
    for name, check in checks:
        problems[name] = problems.get(name) or failure_of(partial(check, dtype, device))
    return problems


def check_attentions(
    attention: Callable[[PrefixTrees, int | None], AttentionFunction],
    model: Architecture,
    layout: Layout,
    dtype: torch.dtype,
    device: torch.device,
    share: bool,
) -> None:
    """Checks `attention` at each of the model's head shapes, with a window and sinks where it has them."""
    cases = {(block.shape(layout.tp), bool(block.window), block.sinks) for block in model.attentions}
    for shape, windowed, with_sinks in sorted(cases):
        check_attention(attention, shape, dtype, device, share, layout.cp, windowed, with_sinks)


def _check_swiglu(dtype: torch.dtype, device: torch.device) -> None:
    def fused(gate_up: Tensor, weights: Tensor) -> Tensor:
        return torch.cat([bias_swiglu_impl(gate_up, None), stacked.fused_swiglu(gate_up, weights.float())])

    def plain(gate_up: Tensor, weights: Tensor) -> Tensor:
        return torch.cat([Activation.SILU(gate_up), stacked.weighted(Activation.SILU, gate_up, weights)])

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
    inputs, d_output = torch.randn(2, 37, 48, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    total = torch.ones(48, 48, device=device)
    if te:
        from transformer_engine.pytorch import Linear

        linear = Linear(48, 48, bias=False, fuse_wgrad_accumulation=True, params_dtype=dtype, device=device)
        linear.weight.main_grad = total
        with torch.enable_grad():
            linear(inputs.requires_grad_()).backward(d_output)
    else:
        megatron_layers.fused_weight_gradient_mlp_cuda.wgrad_gemm_accum_fp32(inputs, d_output, total)
    require_close("sum", total, 1 + d_output.float().T @ inputs.detach().float(), dtype)
