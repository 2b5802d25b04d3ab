"""Stands in for SGLang 1.0.1's compiled kernels on a CPU that they are not built for.

SGLang imports them whatever the device, but without AMX it calls only the few that are written here in
torch. This package's parent folder is put on the server's `PYTHONPATH`.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import torch

from . import block_fp8, gated_attention, gemma4, mamba, paged_attention, sampling

# What SGLang looks up as `torch.ops.sgl_kernel.<name>`. Never add `convert_weight_packed`: SGLang takes
# it as the sign that all of its AMX kernels exist.
_OPERATORS: dict[str, Callable[..., object]] = {
    "decode_attention_cpu": paged_attention.decode,
    "extend_attention_cpu": paged_attention.extend,
    "fp8_scaled_mm_cpu": block_fp8.linear,
    "fused_experts_cpu": block_fp8.experts,
    "fused_gdn_gating_cpu": mamba.gates,
    "fused_qk_gemma_rmsnorm_cpu": gated_attention.normalize_heads,
    "fused_qk_gemma_rmsnorm_with_gate_cpu": gated_attention.normalize_heads_and_split_gate,
    "fused_qkvzba_split_reshape_cat_contiguous_cpu": mamba.split_projections,
    "fused_sigmoid_gating_delta_rule_update_cpu": mamba.delta_rule_step,
    "fused_sigmoid_mul_cpu": gated_attention.apply_gate,
    "gemma4_fused_routing_cpu": gemma4.route,
    "gemma_dual_rmsnorm_residual_scalar_cpu": gemma4.end_layer_with_experts,
    "gemma_qkv_rmsnorm_cpu": gemma4.normalize_heads,
    "gemma_rmsnorm_residual_scalar_cpu": gemma4.end_layer,
    "gemma_routing_post_topk_cpu": gemma4.weigh,
}
for _name, _function in _OPERATORS.items():
    setattr(torch.ops.sgl_kernel, _name, _function)

# SGLang calls this operator's `default` overload, which only a registered operator has.
_library = torch.library.Library("sgl_kernel", "FRAGMENT")
_library.define("murmur_hash32_cpu(Tensor seeds, Tensor positions, Tensor columns) -> Tensor")
_library.impl("murmur_hash32_cpu", sampling.murmur_hash32, "CPU")

# Releasing memory synchronises CUDA, which raises where torch has CUDA but the machine does not.
if not torch.cuda.is_available():
    torch.cuda.synchronize = lambda device=None: None


def __getattr__(name: str) -> Callable[..., NoReturn]:
    if name.startswith("__"):
        raise AttributeError(name)

    def unavailable(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(f"SGLang called its kernel {name}, which does not exist on this CPU")

    return unavailable
