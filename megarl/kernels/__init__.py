"""Fused Triton kernels (`triton_ops`) beside their PyTorch twins (`torch_ops`).

The two modules have the same functions, and `ops_for` picks between them.
"""

import importlib
import os
from functools import cache
from types import ModuleType

import torch


def ops_for(tensor: torch.Tensor) -> ModuleType:
    """Triton for CUDA tensors, and for all tensors under Triton's interpreter; else the twins."""
    fused = tensor.is_cuda or os.environ.get("TRITON_INTERPRET") == "1"
    return _load("triton_ops" if fused else "torch_ops")


@cache
def _load(name: str) -> ModuleType:
    return importlib.import_module(f"megarl.kernels.{name}")
