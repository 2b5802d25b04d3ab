"""torch 2.13 multiplies fp32 matrices with MKL, which on AMD processors takes up to 3x oneDNN's time."""

import platform

import torch
from torch import Tensor

_AVAILABLE = platform.machine() == "x86_64" and torch.backends.mkldnn.is_available()
_WORTH_THE_CALL = 1 << 18  # elements in the weight
_FEW_ROWS = 64


def prefers_onednn(weight: Tensor) -> bool:
    suited = weight.is_cpu and weight.dtype == torch.float32 and weight.numel() >= _WORTH_THE_CALL
    return suited and _AVAILABLE and bool(torch.backends.mkldnn.enabled)


def project(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear`, without a gradient."""
    if not (prefers_onednn(weight) and inputs.numel()):
        return torch.nn.functional.linear(inputs, weight, bias)
    rows, linear = inputs.reshape(-1, inputs.shape[-1]), torch.ops.mkldnn._linear_pointwise
    if len(rows) <= _FEW_ROWS and bias is None:  # it repacks its second operand, so that is the smaller one
        result = linear(weight, rows, None, "none", [], "").T.contiguous()
    else:
        result = linear(rows, weight, bias, "none", [], "")
    return result.view(*inputs.shape[:-1], len(weight))
