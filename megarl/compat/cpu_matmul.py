"""Picks the fastest of torch 2.13's ways to multiply by a weight on a CPU.

Its default for fp32 is MKL, which on AMD processors takes up to 3x oneDNN's time. Both libraries
rearrange their second operand on every call, and with few rows that costs more than the arithmetic.
"""

import platform
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor

_HAS_ONEDNN = platform.machine() == "x86_64" and torch.backends.mkldnn.is_available()
_ON_INTEL = _HAS_ONEDNN and "GenuineIntel" in Path("/proc/cpuinfo").read_text()
_LARGE_WEIGHT = 1 << 18  # elements; a smaller weight does not repay the overhead
_FEW_ROWS = {"mkl": 48, "onednn": 64}
_USUAL_ROWS = 16  # the batch size hint for packing


@cache
def has_fast_bf16() -> bool:
    """Whether the CPU has bf16 instructions. Without them oneDNN emulates bf16, which is slower than fp32."""
    features = Path("/proc/cpuinfo").read_text().split()
    return any(name in features for name in ("avx512_bf16", "amx_bf16", "bf16"))


def has_only_avx2() -> bool:
    """Whether the CPU has AVX2 but no AVX-512, with which torch's vectors are twice our kernel's width."""
    return torch.backends.cpu.get_cpu_capability() == "AVX2"


def _is_large(weight: Tensor) -> bool:
    return weight.is_cpu and weight.numel() >= _LARGE_WEIGHT


def _onednn_is_on() -> bool:
    return _HAS_ONEDNN and bool(torch.backends.mkldnn.enabled)


def prefers_onednn(weight: Tensor) -> bool:
    return _is_large(weight) and weight.dtype == torch.float32 and _onednn_is_on() and not _ON_INTEL


def pack(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor] | None:
    """Returns the linear map on a prepacked copy of `weight`, or None if packing would not help."""
    if not (_is_large(weight) and _onednn_is_on()):
        return None
    if weight.dtype == torch.float32 and _ON_INTEL and torch.backends.mkl.is_available():
        # Like CTranslate2, this uses one packed weight for any count of rows.
        packed = torch.ops.mkl._mkl_reorder_linear_weight(weight, _USUAL_ROWS)
        return lambda rows: torch.ops.mkl._mkl_linear(rows, packed, weight, bias, len(rows))
    if weight.dtype == torch.float32 or has_fast_bf16():
        packed = torch.ops.mkldnn._reorder_linear_weight(weight, _USUAL_ROWS)
        return partial(_onednn, weight=packed, bias=bias)
    return None


def project(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear`, without a gradient."""
    if not (_is_large(weight) and weight.dtype == torch.float32 and inputs.numel()):
        return torch.nn.functional.linear(inputs, weight, bias)
    library = "onednn" if prefers_onednn(weight) else "mkl"
    multiply = _onednn if library == "onednn" else torch.nn.functional.linear
    rows = inputs.reshape(-1, inputs.shape[-1])
    if len(rows) > _FEW_ROWS[library]:
        result = multiply(rows, weight, bias)
    else:  # the library repacks its second operand, so pass the smaller one there
        result = multiply(weight, rows, None).T.contiguous()
        if bias is not None:
            result += bias
    return result.view(*inputs.shape[:-1], len(weight))


def _onednn(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
