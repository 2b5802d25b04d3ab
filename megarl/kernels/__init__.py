"""Fused Triton kernels (`triton_ops`) and their torch references (`torch_ops`), with the same functions."""

import importlib
import os
from functools import cache
from types import ModuleType

import torch


def ops_for(tensor: torch.Tensor) -> ModuleType:
    """The Triton kernels for CUDA tensors or under Triton's interpreter, and else the torch references."""
    fused = tensor.is_cuda or os.environ.get("TRITON_INTERPRET") == "1"
    return _load("triton_ops" if fused else "torch_ops")


@cache
def _load(name: str) -> ModuleType:
    return importlib.import_module(f"megarl.kernels.{name}")
